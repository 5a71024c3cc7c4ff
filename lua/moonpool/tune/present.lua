-- What `tune` found, as text, as a policy file and as data.

local evaluation = require("moonpool.tune.evaluation")
local grid = require("moonpool.grid")
local json = require("moonpool.json")
local size = require("moonpool.size")
local text = require("moonpool.text")

local present = {}

---@param result moonpool.ReplayResult
---@return string
local function figures(result)
  return ("%s reserved in %s (~%s ms)"):format(
    size.format(result.peak_reserved_bytes),
    size.counted(result.driver_calls, "driver call"),
    size.commas(evaluation.cost_ms(result))
  )
end

---@param tuning moonpool.Tuning
---@return string
local function comparison(tuning)
  local chosen, default = tuning.chosen, tuning.default.whole --[[@as moonpool.ReplayResult]]
  if not chosen then return "No policy that was tried fits, so none was written." end
  if tuning.trials == 1 then return ("The budget allowed only `default`, with %s."):format(figures(default)) end
  if chosen == tuning.default then
    return ("`default` is already as good, with %s: nothing was found that saves %s."):format(
      figures(default),
      tuning.bar
    )
  end
  local other = default.completed and "has " .. figures(default) or "does not fit"
  return ("It has %s, where `default` %s."):format(figures(chosen.whole), other)
end

---@param demand moonpool.Demand
---@param cured boolean?
---@return string
local function about_oom(demand, cured)
  if not demand.oom then return "" end
  if cured and demand.oom.elusive then
    return " A replay does not repeat the OOM in the recording: see `moonpool why`."
  end
  local outcome = not cured and "would still fail, or its step would: see `moonpool why`"
    or demand.oom.is_open_ended and "would now fit, but its step may not: see `moonpool why`"
    or "would now fit"
  return (" The request for %s that ran out of memory in the recording %s."):format(
    size.format(demand.oom.size),
    outcome
  )
end

---@param tuning moonpool.Tuning
---@param demand moonpool.Demand
---@return string
function present.verdict(tuning, demand)
  return comparison(tuning) .. (tuning.chosen and about_oom(demand, tuning.cures_oom) or "")
end

---@param tuning moonpool.Tuning
---@param demand moonpool.Demand
---@param path string
---@param capacity integer?
---@return string
function present.policy_file(tuning, demand, path, capacity)
  local aim = capacity and "the least driver work that fits in " .. size.format(capacity) or "the least memory"
  local header = "`moonpool tune` wrote this for %s, on a replay of %s. %s"
  header = header:format(aim, text.one_line(path:match("[^/]*$")), present.verdict(tuning, demand))
  for _, assumption in ipairs(demand.assumptions) do
    header = header .. " " .. text.one_line(assumption)
  end
  return "-- " .. grid.wrap(header, "-- ") .. "\n\n" .. tuning.chosen.source
end

---@param tuning moonpool.Tuning
---@param width integer?
---@return string
function present.trade_offs(tuning, width)
  local rows = { { "", "policy", "earlier: reserved", "driver", "later: reserved", "driver", "all calls", "waits" } }
  for _, trial in ipairs(tuning.rows) do
    local whole = assert(trial.whole)
    local later = whole.later
    rows[#rows + 1] = {
      trial == tuning.chosen and "*" or "",
      trial.name,
      trial.earlier.completed and size.format(trial.earlier.peak_reserved_bytes) or "does not fit",
      ("~%s ms"):format(size.commas(trial.earlier.estimated_driver_ms)),
      whole.completed and later and size.format(later.peak_reserved_bytes) or "does not fit",
      later and ("~%s ms"):format(size.commas(later.estimated_driver_ms)) or "",
      size.commas(whole.driver_calls),
      size.commas(whole.host_waits),
    }
  end
  return grid.format(rows, "llr", width)
end

---@param advice moonpool.TorchAdvice
---@param default moonpool.TorchAdvice
---@param recorded_conf string? If the job ran on PyTorch's allocator.
---@param demand moonpool.Demand
---@param width integer?
---@return string
function present.torch_text(advice, default, recorded_conf, demand, width)
  if not demand.has_trace then return "Without a trace, nothing can be said of PyTorch's settings." end
  if not advice.result.completed then return "Under PyTorch's own allocator, no setting that was tried fits." end
  local predicted = (advice.approximate and "about " or "") .. figures(advice.result)
  local oom = about_oom(demand, advice.cures_oom)
  if advice.conf == "" then
    return grid.wrap(
      ("Under PyTorch's own allocator, no setting beats its default, with %s."):format(predicted) .. oom,
      "",
      width
    )
  end
  if advice.conf == recorded_conf then
    local line = "Under PyTorch's own allocator, no setting beats the one that the job has already, with %s."
    return grid.wrap(line:format(predicted) .. oom, "", width)
  end
  local without = default.result.completed and figures(default.result) or "an OOM"
  local line = ("Under PyTorch's own allocator, this setting predicts %s, against %s without it."):format(
    predicted,
    without
  )
  return grid.wrap(line .. oom, "", width) .. "\n  PYTORCH_ALLOC_CONF=" .. advice.conf
end

---@param result moonpool.ReplayResult
---@param more table
---@return table more
local function result_data(result, more)
  for key in ("completed peak_reserved_bytes driver_calls host_waits estimated_driver_ms"):gmatch("%S+") do
    more[key] = result[key]
  end
  return more
end

---@param tuning moonpool.Tuning
---@param advice moonpool.TorchAdvice
---@return table
function present.data_of(tuning, advice)
  local shown = tuning.chosen or tuning.default
  local data = result_data(
    shown.whole,
    { default_is_as_good = tuning.chosen == tuning.default and tuning.trials > 1, trials = tuning.trials }
  )
  data.pytorch_alloc_conf, data.trade_offs = advice.result.completed and advice.conf or json.null, {}
  data.pytorch_peak_reserved_bytes = advice.result.completed and advice.result.peak_reserved_bytes or json.null
  for index, trial in ipairs(tuning.rows) do
    data.trade_offs[index] = result_data(trial.whole, { policy = trial.name, chosen = trial == tuning.chosen })
    data.trade_offs[index].later_peak_reserved_bytes = trial.whole.later and trial.whole.later.peak_reserved_bytes
  end
  return data
end

return present
