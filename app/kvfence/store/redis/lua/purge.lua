-- Takes a cursor and a tag. Deletes a batch of the entries that carry the tag. With an empty tag, it deletes those
-- that are older than an erase of one of their tags. An entry of an earlier release has no tags, and could be
-- anybody's, so it goes too.
-- Replies {cursor, entries, bytes}: where to go on ('0' at the end), and what it deleted.

local erased_tag, deleted, freed = ARGV[OWN + 1], 0, 0

local function is_erased(text)
  if not text:find(';', 1, true) then return true end
  if erased_tag ~= '' then return text:find(erased_tag, 1, true) end
  local record = parse_record(text)
  return not (record and record.tags) or record.written < last_erase_of(record.tags)
end

open()
local page = damaged and { '0', {} } or call('HSCAN', keys.records, ARGV[OWN], 'COUNT', BATCH)
for i = 1, #page[2], 2 do
  local record = is_erased(page[2][i + 1]) and record_of(page[2][i])
  if record then
    drop(page[2][i], record)
    if record.due > now then deleted, freed = deleted + 1, freed + record.size end
  end
end
close()
-- Damage makes the next calls delete every entry, so the scan starts again.
if damaged then return { '00', deleted, freed } end
return { page[1], deleted, freed }
