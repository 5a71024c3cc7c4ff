-- The batch is too large for the card.

---@type moonpool.Mistake
return {
  change = "smaller_batch",
  unless = "shorter_batch",
  degrees = { 2, 4, 8, 16, 32, 64 },
  sign = function(d)
    return { share = 1 - d.activations.fixed_share, is_unfinished = d.is_open_ended and d.request.origin == "forward" }
  end,
  saves = function(at, found, parts)
    return at.activations * found.share * (1 - 1 / parts)
  end,
  words = function(saved, found, parts)
    local advice = "Cut the batch to 1/%d of its size%s: that saves about %s."
    return advice:format(parts, found.is_unfinished and " or less" or "", saved)
  end,
}
