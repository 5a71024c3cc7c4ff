"""Our rebuilds of the published jobs. Each calls `reset_peak` where its source began to measure.

They need no weights or data. A rebuild keeps the operators of its source and the lifetimes of its tensors, so a
variable that seems idle is there to hold its tensor. Steps that only repeat the one before are left out.
"""
