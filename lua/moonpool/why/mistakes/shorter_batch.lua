-- One step is larger than any before it.

---@type moonpool.Mistake
return {
  change = "shorter_batch",
  sign = function(d)
    local trend = d.trend
    return trend and trend.pattern == "spike" and trend.swing + (d.outlook.rest_bytes or 0) - trend.earlier_swing
  end,
  saves = function(_, excess_bytes)
    return excess_bytes
  end,
  words = function(saved)
    local advice = "Shorten that batch, or whatever made this step larger, to the size of earlier ones"
    return ("%s: that saves about %s."):format(advice, saved)
  end,
}
