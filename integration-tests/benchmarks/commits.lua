-- For sysbench: upserts one random row of a table in each commit.
sysbench.cmdline.options = {
  into = { "The table", "" },
  rows = { "Its number of rows", 0 },
  clause = { "What makes an INSERT an upsert", "" },
}

local connection

function thread_init()
  connection = sysbench.sql.driver():connect()
end

function event()
  local options, random = sysbench.opt, sysbench.rand.uniform
  local row = string.format("(%d, 'paid', %d.50)", random(0, options.rows - 1), random(1, 9999))
  local insert = "INSERT INTO %s (id, status, amount) VALUES %s %s"
  connection:query(insert:format(options.into, row, options.clause))
end
