-- A snapshot's tree as a file's bytes, with every number exact.

local json = require("moonpool.json")
local kinds = require("moonpool.snapshot.kinds")
local pickle = require("moonpool.snapshot.pickle")

local encode = {}

---@param tree any
---@return string
function encode.pickle(tree)
  return pickle.encode(tree, kinds)
end

---@param path string
---@return boolean
function encode.is_pickle(path)
  return not path:lower():gsub("%.gz$", ""):find("%.json$")
end

---In the form that a file's name asks for.
---@param tree any
---@param path string
---@return string
function encode.for_path(tree, path)
  return encode.is_pickle(path) and encode.pickle(tree) or json.compact(tree)
end

return encode
