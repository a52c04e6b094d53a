-- Limits and leases, as in store/local_limits.py. They are outside the generation, so that an erase resets no limit.

local WINDOW, LEASE = 60, 15000
-- Redis is slow to turn a number into an argument, so the present second is kept as text too.
local second, this_second = math.floor(now / 1000), ARGV[2]:sub(1, -4)
local MILLION, MOST = 1000000, 2e15

-- A window is a hash of amounts by second, with their sum as of the second `at`. It is added up anew once a second.
local function window(key)
  local state = try('HMGET', key, 'at', 'sum')
  if state.err then call('UNLINK', key) end
  local used = tonumber(state[2])
  if used and state[1] == this_second then return { key = key, used = used } end
  used = 0
  if not state[1] then return { key = key, used = 0 } end
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do
    local at, amount = tonumber(fields[i]), tonumber(fields[i + 1]:match('^%d+$') or '')
    if at and amount and at > second - WINDOW then used = used + amount else call('HDEL', key, fields[i]) end
  end
  if used > 0 then call('HSET', key, 'at', this_second, 'sum', used) end
  return { key = key, used = used }
end

-- A refund is capped at what that second holds, so a second that has left the window refunds nothing.
local function add(counts, at, amount)
  if amount < 0 then amount = math.max(amount, -(tonumber(call('HGET', counts.key, at)) or 0)) end
  if amount == 0 then return end
  counts.used = counts.used + amount
  local is_first_in_second = call('HINCRBY', counts.key, at, amount) == amount
  call('HSET', counts.key, 'at', this_second, 'sum', counts.used)
  if is_first_in_second then call('EXPIRE', counts.key, WINDOW) end
end

local function seconds_until(counts, most)
  local left = counts.used
  for at = second - WINDOW + 1, second do
    left = left - (tonumber(call('HGET', counts.key, at)) or 0)
    if left <= most then return at + WINDOW - second end
  end
  return WINDOW
end

local function is_full(slots, most)
  if size_of('ZCARD', slots) < most then return false end
  call('ZREMRANGEBYSCORE', slots, '-inf', now)
  return call('ZCARD', slots) >= most
end

-- Where an account's keys begin. The tenant's own account has no id.
local function root_of(key_id)
  return key_id == '' and root or root .. 'key:' .. key_id .. ':'
end

local function digits(number)
  return ('%.0f'):format(number)
end

-- A month's count only rises. A double would round money, so a count is two integers: whole tokens or millionths of
-- the currency, and millionths of those. `floor` is what the gateway knows to have been used, even if Redis has lost it.
local function count_month(at, month, floor, floor_part, amount, amount_part)
  local key = at .. 'month:' .. month
  local text, held, held_part = try('GET', key), nil, nil
  if type(text) == 'string' and #text < 24 then held, held_part = text:match('^(%d+) ?(%d*)$') end
  held, held_part = tonumber(held or '') or 0, tonumber(held_part or '') or 0
  if held > MOST or held_part >= MILLION then held, held_part = 0, 0 end
  local used, part = held, held_part
  if floor > used or (floor == used and floor_part > part) then used, part = floor, floor_part end
  used, part = used + amount + math.floor((part + amount_part) / MILLION), (part + amount_part) % MILLION
  if used >= MOST then used, part = MOST, 0 end
  if used ~= held or part ~= held_part then
    call('SET', key, digits(used) .. (part > 0 and ' ' .. part or ''), 'EX', 32 * 86400)
  end
  return used, part
end

-- The part of a budget that requests in flight have reserved. `holds` has each request's expiry, and `held` has its
-- amount, with their sum under '+'.
local function held_by(at, field)
  local text = try('HGET', at .. 'held', field)
  if type(text) == 'table' then call('UNLINK', at .. 'held') end
  return type(text) == 'string' and #text <= 16 and tonumber(text:match('^%d+$') or '') or 0
end

local function add_to_held(at, amount)
  call('HSET', at .. 'held', '+', digits(math.max(held_by(at, '+') + amount, 0)))
end

local function release_hold(at, id)
  if try('ZREM', at .. 'holds', id) ~= 1 then return end
  local amount = held_by(at, id)
  if call('HDEL', at .. 'held', id) == 1 then add_to_held(at, -amount) end
end

local function total_held(at)
  if size_of('ZCARD', at .. 'holds') == 0 then
    call('UNLINK', at .. 'held')
    return 0
  end
  for _, id in ipairs(call('ZRANGEBYSCORE', at .. 'holds', '-inf', now, 'LIMIT', 0, BATCH)) do release_hold(at, id) end
  return held_by(at, '+')
end

local function keep_holds(at)
  call('PEXPIRE', at .. 'holds', LEASE)
  call('PEXPIRE', at .. 'held', LEASE)
end

local function hold(at, id, amount)
  if amount == '0' then return end
  size_of('ZCARD', at .. 'holds')
  add_to_held(at, amount - held_by(at, id))
  call('HSET', at .. 'held', id, amount)
  call('ZADD', at .. 'holds', now + LEASE, id)
  keep_holds(at)
end

local function holder_of(lease)
  local holder = lease ~= '' and try('GET', root .. 'lease:' .. lease)
  return type(holder) == 'string' and holder or nil
end

-- Each account follows a semicolon: its key's id, its limits with 0 for none, and perhaps its floors.
local function accounts_in(text)
  local accounts = {}
  for key_id, rpm, tpm, slots, monthly, budget, floors in text:gmatch(';(%w*) (%d+) (%d+) (%d+) (%d+) (%d+)([^;]*)') do
    accounts[#accounts + 1] = {
      at = root_of(key_id), rpm = rpm + 0, tpm = tpm + 0, slots = slots + 0, monthly = monthly + 0, budget = budget + 0,
      floors = floors, requests = false, tokens = false, used = 0, cost = 0, part = 0,
    }
  end
  return accounts
end

local function read_month(one, month)
  local tokens, cost, part = one.floors:match('(%d+) (%d+) (%d+)')
  if one.monthly > 0 then one.used = count_month(one.at, month, tokens + 0, 0, 0, 0) end
  if one.budget > 0 then one.cost, one.part = count_month(one.at .. 'cost:', month, cost + 0, part + 0, 0, 0) end
end

local function is_over(at, limit, used, needs)
  return limit > 0 and needs ~= '0' and used + total_held(at) + needs > limit
end

-- Every budget comes before any rate, so that no client is told to retry in vain.
local function decide_reservation(accounts, amount, needs, needs_cost)
  for i, one in ipairs(accounts) do
    if is_over(one.at, one.monthly, one.used, needs) then return 'month', 1, i end
    if is_over(one.at .. 'cost:', one.budget, one.cost + math.min(one.part, 1), needs_cost) then return 'cost', 1, i end
  end
  for i, one in ipairs(accounts) do
    if one.tokens and one.tokens.used + amount > one.tpm then
      return 'tokens', seconds_until(one.tokens, one.tpm - amount), i
    end
    if one.slots > 0 and is_full(one.at .. 'slots', one.slots) then return 'concurrency', 1, i end
  end
  return 'reserved', 0, 1
end

local function reserve_in(one, id, amount, to_hold, to_hold_cost)
  if one.tokens then add(one.tokens, this_second, amount) end
  if one.monthly > 0 then hold(one.at, id, to_hold) end
  if one.budget > 0 then hold(one.at .. 'cost:', id, to_hold_cost) end
  if one.slots > 0 then
    call('ZADD', one.at .. 'slots', now + LEASE, id)
    call('PEXPIRE', one.at .. 'slots', LEASE)
  end
end

-- Takes a limit request as one string. Returns {decision, second, seconds to retry after, the index of the account that
-- has refused, holder}, and then for each account its requests, tokens, month's tokens, and the two integers of its cost.
local function admit(text, missed)
  local id, counts, reserve, amount, lease, waits_for, month, needs, needs_cost, to_hold, to_hold_cost =
    text:match('^(%S+) (%d) (%S+) (%d+) (%S*) (%S*) (%S+) (%d+) (%d+) (%d+) (%d+)')
  local accounts, decision, retry, by, holder = accounts_in(text), 'counted', 0, 1, nil
  for i, one in ipairs(accounts) do
    one.requests = one.rpm > 0 and window(one.at .. 'requests')
    one.tokens = one.tpm > 0 and window(one.at .. 'tokens')
    if missed or reserve == 'always' then read_month(one, month) end
    if retry == 0 and counts == '1' and one.requests and one.requests.used >= one.rpm then
      decision, retry, by = 'requests', seconds_until(one.requests, one.rpm - 1), i
    end
  end
  if retry == 0 and (reserve == 'always' or (reserve == 'on_miss' and missed)) then
    holder = holder_of(lease)
    if holder and (waits_for == '*' or waits_for == holder) then
      decision = 'wait'
    else
      decision, retry, by = decide_reservation(accounts, amount + 0, needs, needs_cost)
    end
  end
  if decision == 'reserved' and lease ~= '' and not holder then call('SET', root .. 'lease:' .. lease, id, 'PX', LEASE) end
  local reply = { decision, second, retry, by - 1, decision == 'wait' and holder:match('^[%w_]+$') or '' }
  for i, one in ipairs(accounts) do
    if counts == '1' and one.requests and retry == 0 then add(one.requests, this_second, 1) end
    if decision == 'reserved' then reserve_in(one, id, amount + 0, to_hold, to_hold_cost) end
    reply[5 * i + 1], reply[5 * i + 2] = one.requests and one.requests.used or 0, one.tokens and one.tokens.used or 0
    reply[5 * i + 3], reply[5 * i + 4], reply[5 * i + 5] = one.used, one.cost, one.part
  end
  return reply
end

local function settle_month(at, id, month, used, part)
  if used ~= '0' or part ~= '0' then count_month(at, month, 0, 0, used + 0, part + 0) end
  release_hold(at, id)
end

local function settle(text)
  local id, lease, amount, reserved_at, refund_from, month, used, cost, part =
    text:match('^(%S+) (%S*) (%-?%d+) (%d+) (%d+) (%S+) (%d+) (%d+) (%d+)')
  if holder_of(lease) == id then call('DEL', root .. 'lease:' .. lease) end
  for _, one in ipairs(accounts_in(text)) do
    if one.monthly > 0 then settle_month(one.at, id, month, used, '0') end
    if one.budget > 0 then settle_month(one.at .. 'cost:', id, month, cost, part) end
    try('ZREM', one.at .. 'slots', id)
    if refund_from ~= '0' and one.rpm > 0 then add(window(one.at .. 'requests'), refund_from, -1) end
    if amount ~= '0' and one.tpm > 0 then
      add(window(one.at .. 'tokens'), amount + 0 > 0 and this_second or reserved_at, amount + 0)
    end
  end
end
