-- Deletes a batch of the retired generations' entries. Replies {done, entries, bytes}: what it deleted.

local done, entries, size = sweep_retired()
return { done and 1 or 0, entries, size }
