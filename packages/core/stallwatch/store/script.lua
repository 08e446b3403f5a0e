-- Every operation of the Redis store, each atomic. ARGV is the prefix of all keys, the operation
-- and its argument as JSON. Under the prefix:
--
--   processes          sorted set: process -> when it expires
--   lease:<process>    hash: seen, version, floor, card
--   records:<process>  hash: key -> body
--   log:<process>      list: the keys that each of its last versions changed
--   group:<id>         set of "<process> <key>"
--   progress:<id>      the time of the group's last progress
--   news:<process>     set of group ids
--   mail:<box>         list
--   claim:<key>        its owner
--   history            hash: step name -> what has been learned of it

local prefix, operation, given = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

-- A key that something else has overwritten with another type is dropped.
local function call(command, key, ...)
    local reply = redis.pcall(command, prefix .. key, ...)
    if type(reply) == 'table' and reply.err then
        if not reply.err:find('WRONGTYPE') then error(reply) end
        redis.call('DEL', prefix .. key)
        return redis.call(command, prefix .. key, ...)
    end
    return reply
end

-- Redis would cut a number in a reply down to an integer.
local function decimal(number) return string.format('%.6f', number) end

local function lease(process)
    local fields = call('HMGET', 'lease:' .. process, 'seen', 'version', 'floor', 'card')
    local seen, version, floor = tonumber(fields[1]), tonumber(fields[2]), tonumber(fields[3])
    if seen and version and floor then return version, floor, seen, fields[4] or '' end
end

local function take(key, ...)
    local items = call(...)
    if #items > 0 then call('DEL', key) end
    return items
end

local function collect(box) return take('mail:' .. box, 'LRANGE', 'mail:' .. box, 0, -1) end

local function tell(process, id)
    call('SADD', 'news:' .. process, id)
    call('EXPIRE', 'news:' .. process, given.keep_mail)
end

local function tell_group(id, joined)
    local told, others = {[given.process] = true}, false
    for _, member in ipairs(call('SMEMBERS', 'group:' .. id)) do
        local process = member:match('^%S*')
        if not told[process] then
            told[process], others = true, true
            tell(process, id)
        end
    end
    if joined and others then tell(given.process, id) end
end

local operations = {collect = collect}

function operations.write()
    local process, version = given.process, given.version
    local records, log = 'records:' .. process, 'log:' .. process
    local stored, floor = lease(process)
    if given.whole then
        if stored and stored > version and stored < version + given.versions then
            return {0, {}, {}} -- it timed out on its way, and later writes have overtaken it
        end
        floor = version
    elseif stored ~= given.base then
        return {0, {}, {}}
    end
    -- A full Redis refuses a script only if its first write needs memory.
    call('ZADD', 'processes', decimal(now + given.keep), process)
    if given.whole then
        call('DEL', records)
        call('DEL', log)
    end

    local keys, touched = {}, {}
    for key, change in pairs(given.changes) do
        local id, body = change[1], change[2]
        keys[#keys + 1] = key
        if body == cjson.null then call('HDEL', records, key) else call('HSET', records, key, body) end
        if id ~= cjson.null then
            local member, joined = process .. ' ' .. key, false
            if body == cjson.null then
                call('SREM', 'group:' .. id, member)
                if call('EXISTS', 'group:' .. id) == 0 then call('DEL', 'progress:' .. id) end
            else
                joined = call('SADD', 'group:' .. id, member) == 1 or given.whole
                call('EXPIRE', 'group:' .. id, given.keep_group)
            end
            touched[id] = touched[id] or joined
        end
    end
    for id, ago in pairs(given.progress) do
        if call('EXISTS', 'group:' .. id) == 1 then
            local at = math.max(now - ago, tonumber(call('GET', 'progress:' .. id)) or 0)
            call('SET', 'progress:' .. id, decimal(at), 'EX', given.keep_group)
            touched[id] = touched[id] or false
        end
    end
    for id, joined in pairs(touched) do tell_group(id, joined) end

    if #keys > 0 and not given.whole then
        call('RPUSH', log, cjson.encode(keys))
        call('LTRIM', log, -given.versions, -1)
    end
    call('HSET', 'lease:' .. process, 'seen', decimal(now), 'version', version,
        'floor', math.max(floor, version - given.versions), 'card', given.card)
    for _, key in ipairs({'lease:' .. process, records, log}) do call('EXPIRE', key, given.keep) end
    call('EXPIRE', 'processes', given.keep_group)
    if given.whole then call('ZREMRANGEBYSCORE', 'processes', '-inf', decimal(now)) end
    return {1, take('news:' .. process, 'SMEMBERS', 'news:' .. process), collect(process)}
end

function operations.leases(only)
    if only == cjson.null then only = call('ZRANGEBYSCORE', 'processes', decimal(now), '+inf') end
    local found = {}
    for _, process in ipairs(only) do
        local version, _, seen, card = lease(process)
        if version then found[#found + 1] = {process, decimal(now - seen), version, card} end
    end
    return found
end

-- The keys and bodies that the last `count` versions changed, or nil if the log can't tell.
local function changed(process, count)
    local entries = count > 0 and call('LRANGE', 'log:' .. process, -count, -1) or {}
    if #entries ~= count then return end
    local seen, flat = {}, {}
    for _, entry in ipairs(entries) do
        for _, key in ipairs(cjson.decode(entry)) do
            if not seen[key] then
                seen[key] = true
                flat[#flat + 1] = key
                flat[#flat + 1] = call('HGET', 'records:' .. process, key)
            end
        end
    end
    return flat
end

function operations.read(versions)
    local found = {}
    for process, since in pairs(versions) do
        local version, floor = lease(process)
        if version then
            local sound, flat = false, nil
            if since >= math.max(floor, 1) and since <= version then
                sound, flat = pcall(changed, process, version - since)
            end
            if sound and flat then
                found[#found + 1] = {process, version, 0, flat}
            else
                found[#found + 1] = {process, version, 1, call('HGETALL', 'records:' .. process)}
            end
        end
    end
    return found
end

function operations.groups(ids)
    local found = {}
    for index, id in ipairs(ids) do
        local records, at = {}, tonumber(call('GET', 'progress:' .. id))
        for _, member in ipairs(call('SMEMBERS', 'group:' .. id)) do
            local process, key = member:match('^(%S*) (.*)$')
            local body = process and call('HGET', 'records:' .. process, key)
            if body then
                records[#records + 1] = {process, key, body}
            else
                call('SREM', 'group:' .. id, member)
            end
        end
        found[index] = {at and {decimal(at), decimal(now - at)} or {}, records}
    end
    return found
end

function operations.post()
    local key = 'mail:' .. given.box
    call('RPUSH', key, given.body)
    call('LTRIM', key, -given.limit, -1)
    call('EXPIRE', key, given.keep)
end

function operations.claim()
    local owned = {}
    for _, key in ipairs(given.keys) do
        local owner = call('GET', 'claim:' .. key)
        if not owner then call('SET', 'claim:' .. key, given.owner, 'EX', given.keep) end
        if not owner or owner == given.owner then owned[#owned + 1] = key end
    end
    return owned
end

function operations.history(names)
    if names == cjson.null then return call('HGETALL', 'history') end
    local flat = {}
    for _, name in ipairs(names) do
        local body = call('HGET', 'history', name)
        if body then
            flat[#flat + 1] = name
            flat[#flat + 1] = body
        end
    end
    return flat
end

function operations.set_history()
    for name, body in pairs(given.bodies) do
        if body == cjson.null then
            call('HDEL', 'history', name)
        else
            call('HSET', 'history', name, body)
        end
    end
    call('EXPIRE', 'history', given.keep)
end

return operations[operation](given)
