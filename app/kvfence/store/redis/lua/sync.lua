-- Does nothing beyond the start of every script, where the gateway and Redis agree on the generation.

return {}
