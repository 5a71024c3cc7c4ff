-- Errors that are the user's to fix, as against faults of moonpool's own.

local failure = {}

local METATABLE = {
  __tostring = function(self)
    return self.message
  end,
}

---Raises an error that the command line prints as one line, with exit status 2.
---@param format string
---@param ... any
---@return any never
function failure.raise(format, ...)
  error(setmetatable({ message = format:format(...) }, METATABLE), 0)
end

---@param problem any What pcall caught.
---@return string? message If it came from `raise`.
function failure.message(problem)
  return getmetatable(problem) == METATABLE and problem.message or nil
end

---For xpcall. Any other error is a fault of moonpool's own.
---@param problem any
---@return any
function failure.with_traceback(problem)
  if failure.message(problem) or tostring(problem):find("^internal error: ") then return problem end
  return debug.traceback("internal error: " .. tostring(problem), 2)
end

return failure
