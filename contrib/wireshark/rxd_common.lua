-- What rxd.lua and firxd.lua share. It avoids Lua's bit operators, which differ
-- between Wireshark releases.

-- bits returns a bit field of v, given the value of its lowest bit and how many values it can take.
local function bits(v, weight, values) return math.floor(v / weight) % values end

local function has(v, weight) return bits(v, weight, 2) == 1 end

-- fields gives a protocol its fields, from rows of name, type, label, and
-- what else that type's constructor takes.
local function fields(proto, prefix, rows)
  local byName, list = {}, {}
  for _, r in ipairs(rows) do
    local name, new = prefix .. "." .. r[1], ProtoField[r[2]]
    if r[4] then byName[r[1]] = new(name, r[3], r[4], r[5], r[6]) else byName[r[1]] = new(name, r[3]) end
    list[#list + 1] = byName[r[1]]
  end
  proto.fields = list
  return byName
end

-- A Cursor reads fields from [at, stop) of a buffer, and throws SHORT at the end.
local SHORT, MALFORMED = {}, {}
local Cursor = {}
Cursor.__index = Cursor

local function cursor(tvb, at, stop)
  return setmetatable({ tvb = tvb, at = at, stop = math.min(stop, tvb:len()) }, Cursor)
end

function Cursor:left() return self.stop - self.at end

function Cursor:take(n)
  if n > self:left() then error(SHORT) end
  self.at = self.at + n
  return self.tvb(self.at - n, n)
end

-- fixed adds a little-endian integer of n bytes to the tree, and returns it.
function Cursor:fixed(tree, field, n)
  local range = self:take(n)
  tree:add_le(field, range)
  return n == 8 and range:le_uint64() or range:le_uint()
end

-- varint returns a LEB128 integer, as a UInt64, and its range.
function Cursor:varint()
  local start, v = self.at, UInt64(0)
  for i = 0, 7 do
    local byte = self:take(1):uint()
    v = v + UInt64(byte % 128):lshift(7 * i)
    if byte < 128 then return v, self.tvb(start, i + 1) end
  end
  error(MALFORMED)
end

function Cursor:int(tree, field)
  local v, range = self:varint()
  tree:add(field, range, v)
  return v
end

-- payload adds as much as there is of the next n bytes.
function Cursor:payload(tree, field, n)
  n = math.min(n, self:left())
  if n > 0 then tree:add(field, self:take(n)) end
end

-- guarded runs a parser over one packet, and marks a packet that it cannot finish.
local function guarded(tree, expert, cut, parse, ...)
  local ok, err = pcall(parse, ...)
  if ok then return end
  if err ~= SHORT and err ~= MALFORMED then error(err, 0) end
  if err == SHORT and cut then tree:append_text(" [cut by the snap length]") else tree:add_proto_expert_info(expert) end
end

local function describe(pinfo, protocol, words, packets)
  pinfo.cols.protocol = protocol
  local text = table.concat(words, " ")
  pinfo.cols.info = packets > 1 and string.format("%s (and %d more in the train)", text, packets - 1) or text
end

local datatypes = { [0] = "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
  "float32", "float64", "complex64", "complex128" }
local atomicOps = { [0] = "min", "max", "sum", "product", "logical-or", "logical-and", "or", "and", "logical-xor",
  "xor", "read", "write", "swap-eq", "swap-ne", "swap-le", "swap-lt", "swap-ge", "swap-gt", "swap-masked" }
local statuses = { [0] = "ok", "bad key", "bad range", "bad rights", "misaligned", "unsupported", "too large", "aborted",
  "truncated", "skipped" }

return { bits = bits, has = has, fields = fields, cursor = cursor, guarded = guarded, describe = describe,
  MALFORMED = MALFORMED, datatypes = datatypes, atomicOps = atomicOps, statuses = statuses }
