-- Freshet's quick start: a table that remembers its changes, a stream that delivers each once,
-- and a view that they keep current.
CREATE DATABASE IF NOT EXISTS quick_start;
USE quick_start;

-- One row per order. The row binlog records every change, with the values that it replaced.
CREATE TABLE orders (order_id BIGINT, status VARCHAR(16), amount DECIMAL(10, 2))
UNIQUE KEY (order_id)
DISTRIBUTED BY HASH (order_id) BUCKETS 1
PROPERTIES (
    "binlog.enable" = "true",
    "binlog.format" = "ROW",
    "binlog.need_historical_value" = "true"
);
INSERT INTO orders VALUES (1, 'created', 100.00), (2, 'created', 200.00), (3, 'created', 300.00);

-- A stream is a bookmark in the table's history. It starts at the present, so it is empty.
CREATE STREAM orders_stream ON TABLE orders PROPERTIES ("type" = "min_delta");
SELECT * FROM orders_stream;

-- Order 1 is paid (writing a key again replaces its row), 2 is cancelled, and 4 and 5 arrive.
INSERT INTO orders VALUES (1, 'paid', 100.00);
DELETE FROM orders WHERE order_id = 2;
INSERT INTO orders VALUES (4, 'created', 400.00), (5, 'created', 500.00);

-- Order 5 is cancelled before anyone has read it.
DELETE FROM orders WHERE order_id = 5;

-- The stream shows the net change, so order 5 is not in it. A SELECT does not move the bookmark.
SELECT order_id, status, amount,
       __DORIS_STREAM_CHANGE_TYPE_COL__ AS change_type,
       __DORIS_STREAM_SEQUENCE_COL__ AS change_tso
FROM orders_stream ORDER BY order_id, change_type DESC;

-- Writing the changes to a table consumes them. The rows and the bookmark move in one commit.
CREATE TABLE orders_changes (
    order_id BIGINT, status VARCHAR(16), amount DECIMAL(10, 2),
    change_type VARCHAR(16), change_tso BIGINT
) DUPLICATE KEY (order_id);
INSERT INTO orders_changes
SELECT order_id, status, amount, __DORIS_STREAM_CHANGE_TYPE_COL__, __DORIS_STREAM_SEQUENCE_COL__
FROM orders_stream;
SELECT COUNT(*) AS waiting FROM orders_stream;

-- A new change puts the stream behind its table again.
INSERT INTO orders VALUES (4, 'paid', 400.00);
SELECT STREAM_NAME, UNIT, LAG > 0 AS is_behind
FROM information_schema.table_stream_consumption WHERE DB_NAME = 'quick_start';

-- The same statement now copies only what is new.
INSERT INTO orders_changes
SELECT order_id, status, amount, __DORIS_STREAM_CHANGE_TYPE_COL__, __DORIS_STREAM_SEQUENCE_COL__
FROM orders_stream;

-- Every change has arrived once, in commit order.
SELECT order_id, status, amount, change_type FROM orders_changes
ORDER BY change_tso, change_type DESC;

-- A materialized view keeps a query's result, and follows the same changes by itself.
CREATE MATERIALIZED VIEW revenue AS
SELECT status, COUNT(*) AS orders, SUM(amount) AS total FROM orders GROUP BY status;
SELECT * FROM revenue ORDER BY status;

-- It is right straight after a write, and costs only the rows that changed.
UPDATE orders SET status = 'shipped' WHERE order_id = 1;
SELECT * FROM revenue ORDER BY status;

-- Clean up. `freshet standalone` starts a server that keeps its data.
DROP MATERIALIZED VIEW revenue;
DROP STREAM orders_stream;
DROP TABLE orders_changes;
DROP TABLE orders;
