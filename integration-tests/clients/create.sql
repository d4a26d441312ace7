CREATE TABLE orders (
  id BIGINT NOT NULL,
  status VARCHAR(16) DEFAULT 'new' COMMENT 'Where it is',
  total DECIMAL(10, 2),
  placed DATETIME(6)
) UNIQUE KEY (id) COMMENT 'What was bought'
PROPERTIES ("binlog.enable" = "true", "binlog.format" = "ROW", "binlog.need_historical_value" = "true");
CREATE TABLE audit (id BIGINT, status VARCHAR(16), change_type VARCHAR(16));
CREATE STREAM changes ON TABLE orders
