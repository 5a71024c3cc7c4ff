-- Prints the table of cards as C, for card.h.

package.path = "lua/?.lua;" .. package.path
local cards = require("moonpool.cards")

---@param model moonpool.CardModel
local function print_card(model)
  local limits = cards.LIMITS[model.capability]
  print(
    ('{"%s", "%s", %.0f, %.0f, %d, %d, %d, %d, %d, %d},'):format(
      model.key,
      model.name,
      model.bytes,
      model.context_bytes,
      model.capability,
      model.processors,
      model.l2_bytes,
      limits.threads,
      limits.blocks,
      limits.shared_kib * 1024
    )
  )
end

print("const card_facts known_cards[] = {")
print_card(cards.UNNAMED)
for _, model in ipairs(cards.MODELS) do
  print_card(model)
end
print("{0}};")
