-- Runs only the shared prelude (generations.lua), in which the gateway and Redis agree on the generation.

return {}
