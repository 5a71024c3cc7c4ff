-- The variables that hold the settings of PyTorch's allocator. The first that is set wins, whole.
-- bindings/python/write_abi.lua hands them to Python and the shim.

return { "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF" }
