local kinds = {}
function kinds.of() return { at_peak = {}, } end
function kinds.listed() return {} end
return kinds
