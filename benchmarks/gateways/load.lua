-- For wrk. Sends the body with each key in turn, and counts a reply only if its status and cache header are right.
local keys, sent, before, after, run, header, expected, period = {}, 0
right, wrong = 0, 0

function init(arguments)
  for key in io.lines(arguments[1]) do keys[#keys + 1] = 'Bearer ' .. key end
  before, after = arguments[2]:match('^(.*)@serial@(.*)$')
  run, header, expected, period = arguments[3], arguments[4], arguments[5], tonumber(arguments[6])
end

function request()
  wrk.headers['Authorization'] = keys[sent % #keys + 1]
  local serial = ('%s %d'):format(run, sent % period)
  sent = sent + 1
  return wrk.format('POST', nil, nil, before .. serial .. after)
end

function response(status, headers, body)
  local found = headers[header] or ''
  if status == 200 and (found == expected or expected == '*' and found ~= '') then
    right = right + 1
  else
    if wrong == 0 then print('The first wrong reply:', status, found, body:sub(1, 500)) end
    wrong = wrong + 1
  end
end

local only_thread
function setup(thread) only_thread = thread end

function done(summary)
  local errors = summary.errors
  local broken = errors.connect + errors.read + errors.write + errors.timeout
  print(only_thread:get('right'), only_thread:get('wrong') + broken, summary.duration)
end
