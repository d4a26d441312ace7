import java.io.StringReader;
import java.math.BigDecimal;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Timestamp;
import java.sql.Types;
import java.util.ArrayList;
import java.util.List;

/** The main job through JDBC: {@code java Job.java URL PASSWORD}. */
final class Job {
  private static final String CONSUME =
      "INSERT INTO audit SELECT id, status, __DORIS_STREAM_CHANGE_TYPE_COL__ FROM changes";
  /** Built from its code, since Java 17 reads a source file in the locale's encoding. */
  private static final String STATUS = "o'b\\" + (char) 0xe9;

  public static void main(String[] arguments) throws Exception {
    try (Connection connection = DriverManager.getConnection(arguments[0], "root", arguments[1]);
        Statement statement = connection.createStatement()) {
      for (String sql : Files.readString(Path.of("create.sql")).split(";")) {
        statement.execute(sql);
      }
      write(connection);
      read(connection);
      describe(connection.getMetaData(), connection.getCatalog());

      connection.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
      expect(Connection.TRANSACTION_READ_COMMITTED, connection.getTransactionIsolation());
      connection.setAutoCommit(false);
      expect(2, statement.executeUpdate(CONSUME));
      connection.rollback();
      expect(2, statement.executeUpdate(CONSUME));
      connection.commit();

      statement.setMaxRows(1);
      expect(List.of("1"), cells(statement.executeQuery("SELECT id FROM audit ORDER BY id"), "id"));
    }
  }

  private static void write(Connection connection) throws SQLException {
    String sql = "INSERT INTO orders VALUES (?, ?, ?, ?)";
    try (PreparedStatement insert = connection.prepareStatement(sql)) {
      insert.setLong(1, 1);
      insert.setString(2, "new");
      insert.setBigDecimal(3, new BigDecimal("-12.50"));
      insert.setTimestamp(4, Timestamp.valueOf("2026-01-02 03:04:05.00006"));
      insert.addBatch();
      insert.setLong(1, 2);
      // The driver sends a Reader's contents with COM_STMT_SEND_LONG_DATA.
      insert.setCharacterStream(2, new StringReader(STATUS));
      insert.setNull(3, Types.DECIMAL);
      insert.setNull(4, Types.TIMESTAMP);
      insert.addBatch();
      expect(2, insert.executeBatch().length);
    }
  }

  private static void read(Connection connection) throws SQLException {
    String sql = "SELECT * FROM changes WHERE id = ?";
    try (PreparedStatement select = connection.prepareStatement(sql)) {
      select.setInt(1, 1);
      expect(
          List.of("new -12.50 2026-01-02 03:04:05.00006"),
          cells(select.executeQuery(), "status", "total", "placed"));
      // The second execution sends no types.
      select.setInt(1, 2);
      expect(List.of(STATUS + " null"), cells(select.executeQuery(), "status", "total"));
    }
  }

  private static void describe(DatabaseMetaData metadata, String database) throws SQLException {
    expect(true, cells(metadata.getCatalogs(), "TABLE_CAT").contains(database));
    expect(
        List.of("audit ", "orders What was bought"),
        cells(
            metadata.getTables(database, null, "%", new String[] {"TABLE"}),
            "TABLE_NAME",
            "REMARKS"));
    expect(
        List.of("id BIGINT 19 0", "status VARCHAR 16 1", "total DECIMAL 10 1",
            "placed DATETIME 26 1"),
        cells(
            metadata.getColumns(database, null, "orders", "%"),
            "COLUMN_NAME", "TYPE_NAME", "COLUMN_SIZE", "NULLABLE"));
    expect(
        List.of("id 1 PRIMARY"),
        cells(metadata.getPrimaryKeys(database, null, "orders"),
            "COLUMN_NAME", "KEY_SEQ", "PK_NAME"));
    expect(
        List.of("PRIMARY id"),
        cells(metadata.getIndexInfo(database, null, "orders", true, false),
            "INDEX_NAME", "COLUMN_NAME"));
    expect(List.of(), cells(metadata.getImportedKeys(database, null, "orders"), "FK_NAME"));
    expect(List.of(), cells(metadata.getProcedures(database, null, "%"), "PROCEDURE_NAME"));
  }

  /** For each row, the named cells with spaces between. */
  private static List<String> cells(ResultSet rows, String... columns) throws SQLException {
    List<String> lines = new ArrayList<>();
    while (rows.next()) {
      List<String> line = new ArrayList<>();
      for (String column : columns) {
        line.add(String.valueOf(rows.getObject(column)));
      }
      lines.add(String.join(" ", line));
    }
    return lines;
  }

  private static void expect(Object expected, Object actual) {
    if (!expected.equals(actual)) {
      throw new AssertionError("expected " + expected + ", got " + actual);
    }
  }
}
