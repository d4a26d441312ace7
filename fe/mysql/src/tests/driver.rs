//! What `mysql_async` sees. It deprecates EOF and takes the password plugin that is offered.

use mysql_async::consts::ColumnType::*;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error, OptsBuilder, Row, Value};

use super::Fixture;
use crate::PACKET_BYTES_MAX;

fn options(fixture: &Fixture) -> OptsBuilder {
    // With these set, the driver does not ask the server for them.
    OptsBuilder::default()
        .prefer_socket(false)
        .max_allowed_packet(Some(2 * PACKET_BYTES_MAX))
        .wait_timeout(Some(60))
        .ip_or_hostname(fixture.address.ip().to_string())
        .tcp_port(fixture.address.port())
        .user(Some("root"))
}

async fn connect(fixture: &Fixture) -> Conn {
    Conn::new(options(fixture)).await.unwrap()
}

fn refusal<T: std::fmt::Debug>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Server(error)) => format!("{} {} {}", error.code, error.state, error.message),
        other => panic!("expected an error from the server, not {other:?}"),
    }
}

async fn text(connection: &mut Conn, sql: &str) -> String {
    connection.query_first(sql).await.unwrap().unwrap()
}

#[tokio::test]
async fn login_passes_on_the_user_database_and_presence_of_a_password() {
    let fixture = Fixture::start().await;
    let with_password = options(&fixture).pass(Some("word"));
    let refused = Conn::new(with_password.clone()).await;
    assert_eq!(refusal(refused), "1045 28000 Access denied for user 'root'");

    let mut connection = Conn::new(with_password.user(Some("secretive")).db_name(Some("shop")))
        .await
        .unwrap();
    assert_eq!(connection.server_version(), (8, 0, 33));
    assert_eq!(text(&mut connection, "database").await, "shop");
    assert_ne!(connection.id(), connect(&fixture).await.id());
}

#[tokio::test]
async fn results_arrive_whole() {
    let fixture = Fixture::start().await;
    let mut connection = connect(&fixture).await;
    let numbers: Vec<i64> = connection.query("numbers").await.unwrap();
    assert!(numbers.into_iter().eq(0..50_001));
    assert!(
        connection
            .query::<i64, _>("nothing")
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(text(&mut connection, "").await, "");

    connection.query_drop("begin").await.unwrap();
    assert_eq!(
        (connection.affected_rows(), connection.get_warnings()),
        (300, 2)
    );
    assert_eq!(connection.info(), "all done");
}

#[tokio::test]
async fn columns_have_mysql_types() {
    let fixture = Fixture::start().await;
    let row: Row = connect(&fixture)
        .await
        .query_first("types")
        .await
        .unwrap()
        .unwrap();
    let described = row.columns_ref().iter().map(|column| {
        (
            column.column_type(),
            column.column_length(),
            column.decimals(),
            column.character_set(),
        )
    });
    assert_eq!(
        described.collect::<Vec<_>>(),
        [
            (MYSQL_TYPE_TINY, 1, 0, 63),
            (MYSQL_TYPE_NEWDECIMAL, 40, 0, 63),
            (MYSQL_TYPE_NEWDECIMAL, 12, 2, 63),
            (MYSQL_TYPE_DATETIME, 22, 2, 63),
            (MYSQL_TYPE_VAR_STRING, 48, 0, 46),
            (MYSQL_TYPE_JSON, 4 << 20, 0, 46),
            (MYSQL_TYPE_NULL, 0, 0, 63),
            (MYSQL_TYPE_LONGLONG, 20, 0, 63),
            (MYSQL_TYPE_DOUBLE, 22, 31, 63),
        ]
    );
    assert_eq!(row.unwrap(), vec![Value::NULL; 9]);
}

#[tokio::test]
async fn the_connection_outlives_errors_and_panics() {
    let fixture = Fixture::start().await;
    let mut connection = connect(&fixture).await;
    for (sql, expected) in [
        ("missing", "1146 42S02 Unknown table 't'"),
        ("fail early", "1690 22003 too big"),
        ("fail late", "1690 22003 too big"),
        ("panic", "1815 HY000 internal error: oh no"),
        ("panic late", "1815 HY000 internal error: oh no"),
    ] {
        assert_eq!(refusal(connection.query::<i64, _>(sql).await), expected);
        assert_eq!(text(&mut connection, "still here").await, "still here");
    }
    assert!(refusal(connection.prep("SELECT ?").await).starts_with("1295"));
    connection.ping().await.unwrap();
}

#[tokio::test]
async fn packets_span_chunks_up_to_the_limit() {
    let fixture = Fixture::start().await;
    let mut connection = connect(&fixture).await;
    // The first fills a chunk exactly on the way in, and the second on the way out.
    for length in [0xff_fffe, 0xff_fffb, 17 << 20] {
        let sql = "x".repeat(length);
        assert!(text(&mut connection, &sql).await == sql);
    }
    let largest_command = "x".repeat(PACKET_BYTES_MAX - 1);
    assert!(refusal(connection.query_drop(largest_command).await).contains("A row is bigger"));
    let too_large = "x".repeat(PACKET_BYTES_MAX + (20 << 20));
    assert!(refusal(connection.query_drop(too_large).await).starts_with("1153"));
}

#[tokio::test]
async fn shutdown_answers_a_running_statement_and_drops_every_session() {
    let mut fixture = Fixture::start().await;
    let (_idle, mut busy) = (connect(&fixture).await, connect(&fixture).await);
    let running = tokio::spawn(async move { busy.query_drop("wait").await });
    assert_eq!(fixture.next_event().await, "started");
    fixture.shutdown.cancel();
    assert_eq!(fixture.next_event().await, "dropped");
    assert!(!fixture.serving.is_finished());

    fixture.release.notify_one();
    running.await.unwrap().unwrap();
    assert_eq!(
        [fixture.next_event().await, fixture.next_event().await],
        ["finished", "dropped"]
    );
    fixture.serving.await.unwrap();
}
