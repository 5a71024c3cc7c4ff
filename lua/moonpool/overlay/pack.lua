-- A whole number as it lies in a struct.

---@param number integer
---@param size integer In bytes.
---@return string
return function(number, size)
  local bytes = {}
  for at = 1, size do
    bytes[at], number = number % 256, math.floor(number / 256)
  end
  return string.char(unpack(bytes))
end
