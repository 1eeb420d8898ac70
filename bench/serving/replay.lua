-- A wrk script that keeps one request in flight for each sequence, and checks the replies.
--
--   wrk -t THREADS -c CONNECTIONS -d SECONDS -s replay.lua URL -- FOLDER THREADS CONNECTIONS
--
-- FOLDER holds <n>.http, a whole request whose id is n, and <n>.expected, the FP32 values of its
-- one BF16 output, for n from 0 to CONNECTIONS - 1. The result is one line of JSON. Round trips are
-- timed here, since wrk's own histogram adds samples for requests that it never sent.

local ffi = require("ffi")
ffi.cdef([[
  struct moment { long seconds, nanoseconds; };
  int clock_gettime(int clock, struct moment *moment);
]])

local MONOTONIC = 1
local WARM_UP_US = 50000
local VALUES_CHECKED_EVERY = 61 -- replies; each one's status and length are checked
local TOLERANCE = 0.02 -- of the largest expected value

local moment = ffi.new("struct moment")
local function now_us()
  ffi.C.clock_gettime(MONOTONIC, moment)
  return tonumber(moment.seconds) * 1e6 + tonumber(moment.nanoseconds) / 1e3
end

local function read(path)
  local file = assert(io.open(path, "rb"))
  local contents = file:read("*a")
  file:close()
  return contents
end

-- In each of wrk's threads ------------------------------------------------------------------------

local requests, expected, sent_us, unsent = {}, {}, {}, {}
local warm_us
latencies_us, replies, wrong, first_us, last_us = {}, 0, 0, 0, 0

function init(args)
  local folder, num_threads, num_connections = args[1], tonumber(args[2]), tonumber(args[3])
  for n = thread_index, num_connections - 1, num_threads do
    requests[n] = read(folder .. "/" .. n .. ".http")
    expected[n] = read(folder .. "/" .. n .. ".expected")
    table.insert(unsent, n)
  end
  -- wrk asks its first thread for one request that it only looks at.
  if thread_index == 0 then
    table.insert(unsent, 0)
  end
end

function request()
  local n = table.remove(unsent) or thread_index
  sent_us[n] = now_us()
  return requests[n]
end

local widened = ffi.new("union { uint32_t bits; float value; }")

local function is_close(body, want)
  local count = #want / 4
  local got = ffi.cast("const uint16_t *", ffi.cast("const char *", body) + #body - 2 * count)
  local values = ffi.cast("const float *", want)
  local largest, worst = 0, 0
  for i = 0, count - 1 do
    widened.bits = got[i] * 65536
    local difference = math.abs(widened.value - values[i])
    if difference ~= difference then
      return false
    end
    largest, worst = math.max(largest, math.abs(values[i])), math.max(worst, difference)
  end
  return worst <= TOLERANCE * largest
end

function response(status, headers, body)
  local arrived_us = now_us()
  local _, id_at = body:find('"id":"', 1, true)
  local n = status == 200 and id_at and tonumber(body:match("%d+", id_at))
  if not n then
    wrong = wrong + 1
    return
  end
  table.insert(unsent, n)
  local tensor_bytes = #body - tonumber(headers["Inference-Header-Content-Length"])
  if tensor_bytes ~= #expected[n] / 2
      or (replies % VALUES_CHECKED_EVERY == 0 and not is_close(body, expected[n])) then
    wrong = wrong + 1
  end
  replies = replies + 1

  warm_us = warm_us or arrived_us + WARM_UP_US
  if arrived_us >= warm_us then
    first_us, last_us = warm_us, arrived_us
    latencies_us[#latencies_us + 1] = arrived_us - sent_us[n]
  end
end

-- In wrk's main thread ----------------------------------------------------------------------------

local threads = {}

function setup(thread)
  thread:set("thread_index", #threads)
  table.insert(threads, thread)
end

function done(summary)
  local errors = summary.errors
  local all, total, failed = {}, 0, errors.connect + errors.read + errors.write
  local from_us, to_us = math.huge, 0
  for _, thread in ipairs(threads) do
    local samples = thread:get("latencies_us")
    for _, us in ipairs(samples) do
      all[#all + 1] = us
    end
    if #samples > 0 then
      from_us = math.min(from_us, thread:get("first_us"))
      to_us = math.max(to_us, thread:get("last_us"))
    end
    total, failed = total + thread:get("replies"), failed + thread:get("wrong")
  end
  table.sort(all)
  local function percentile(share)
    return all[math.ceil(share * #all)] or 0
  end
  print(string.format(
    '{"replies": %d, "failed": %d, "requests_per_s": %.1f, "p50_us": %.1f, "p99_us": %.1f}',
    total, failed, #all > 0 and #all / (to_us - from_us) * 1e6 or 0, percentile(0.5), percentile(0.99)))
end
