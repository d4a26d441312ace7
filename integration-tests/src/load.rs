//! An HTTP client, for Stream Load and the other routes.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use ureq::http::Request;
use ureq::http::request::Builder;
use ureq::{Agent, AsSendBody};

use crate::TEST_TIMEOUT;

/// A Stream Load request, as `root` by default. Its login and headers also serve other routes.
pub struct HttpLoad {
    port: u16,
    database: String,
    path: String,
    headers: BTreeMap<&'static str, String>,
}

#[derive(Debug)]
pub struct HttpReply {
    pub http_status: u16,
    pub location: Option<String>,
    pub text: String,
    /// The parsed body, or null if the body is not JSON.
    pub json: Value,
}

/// Sends a GET request with no login.
pub fn get(address: SocketAddr, path: &str) -> Result<HttpReply> {
    let anonymous = HttpLoad::new(address.port(), "", "").without_header("authorization");
    anonymous.get(&format!("http://{address}{path}"))
}

impl HttpLoad {
    pub fn new(port: u16, database: &str, table: &str) -> Self {
        let load = Self {
            port,
            database: database.to_owned(),
            path: format!("/api/{database}/{table}/_stream_load"),
            headers: BTreeMap::new(),
        };
        load.login("root", "")
    }

    pub fn login(self, user: &str, password: &str) -> Self {
        let credentials = BASE64_STANDARD.encode(format!("{user}:{password}"));
        self.header("authorization", &format!("Basic {credentials}"))
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.insert(name, value.to_owned());
        self
    }

    pub fn without_header(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    /// Addresses the request to another node's HTTP port.
    pub fn at(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Sends the load. An error means that there was no reply. Text and bytes are sent with their
    /// length, and a reader is sent in chunks.
    pub fn send(&self, body: impl AsSendBody) -> Result<HttpReply> {
        self.call(Request::put(self.url(&self.path)), body)
    }

    /// Commits or aborts the load that the header `txn_id` or `label` names.
    pub fn decide(&self, operation: &str) -> Result<HttpReply> {
        let request = Request::put(self.url(&self.path) + "_2pc");
        self.call(request.header("txn_operation", operation), "")
    }

    /// Like [`Self::decide`], but through the route that names no table.
    pub fn decide_in_database(&self, operation: &str) -> Result<HttpReply> {
        let path = format!("/api/{}/_stream_load_2pc", self.database);
        let request = Request::put(self.url(&path));
        self.call(request.header("txn_operation", operation), "")
    }

    pub fn look_up(&self, path: &str) -> Result<HttpReply> {
        self.get(&self.url(path))
    }

    /// Sends a request with a body to any route.
    pub fn request(&self, method: &str, path: &str, body: &str) -> Result<HttpReply> {
        self.call(Request::builder().method(method).uri(self.url(path)), body)
    }

    pub fn get(&self, url: &str) -> Result<HttpReply> {
        self.call(Request::get(url), ())
    }

    /// Sends the headers and the first bytes of the body, `start`, and returns the open socket. The
    /// caller must have set `content-length` or `transfer-encoding`.
    pub fn start(&self, start: &str) -> Result<TcpStream> {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port))?;
        socket.set_read_timeout(Some(TEST_TIMEOUT))?;
        write!(socket, "PUT {} HTTP/1.1\r\nhost: 127.0.0.1\r\n", self.path)?;
        for (name, value) in &self.headers {
            write!(socket, "{name}: {value}\r\n")?;
        }
        write!(socket, "\r\n{start}")?;
        Ok(socket)
    }

    /// Starts the load and hangs up, then waits for the server to hang up too.
    pub fn send_and_hang_up(&self, start: &str) -> Result<()> {
        let mut socket = self.start(start)?;
        socket.shutdown(Shutdown::Write)?;
        // A connection reset counts as hanging up too.
        let _ = socket.read_to_end(&mut Vec::new());
        Ok(())
    }

    fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    fn call(&self, mut request: Builder, body: impl AsSendBody) -> Result<HttpReply> {
        let agent: Agent = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_redirects(0)
            .allow_non_standard_methods(true)
            .timeout_await_100(Some(TEST_TIMEOUT))
            .timeout_global(Some(TEST_TIMEOUT))
            .build()
            .into();
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let mut response = agent
            .run(request.body(body)?)
            .context("no answer to the load")?;
        let text = response.body_mut().read_to_string()?;
        let location = response.headers().get("location");
        Ok(HttpReply {
            http_status: response.status().as_u16(),
            location: location.and_then(|value| Some(value.to_str().ok()?.to_owned())),
            json: serde_json::from_str(&text).unwrap_or_default(),
            text,
        })
    }
}

impl HttpReply {
    pub fn status(&self) -> &str {
        self.field("Status", "status")
    }

    pub fn message(&self) -> &str {
        self.field("Message", "msg")
    }

    /// Checks that the load was refused because its label belongs to a load with this status.
    pub fn expect_label(&self, status: &str) -> Result<()> {
        self.expect("Label Already Exists", &["has already been used"])?;
        ensure!(
            self.json["ExistingJobStatus"] == status,
            "expected {status}, got {}",
            self.json
        );
        Ok(())
    }

    /// Reads a field that has one name in a load's reply, and another in a commit's or an abort's.
    fn field(&self, of_load: &str, of_decision: &str) -> &str {
        let value = self.json.get(of_load).or(self.json.get(of_decision));
        value.and_then(Value::as_str).unwrap_or_default()
    }

    /// Checks for HTTP 200 with this `Status`, and each of `texts` in the `Message`.
    pub fn expect(&self, status: &str, texts: &[&str]) -> Result<()> {
        ensure!(
            self.http_status == 200
                && self.status() == status
                && texts.iter().all(|text| self.message().contains(text)),
            "expected {status} with {texts:?}, got HTTP {} and {}",
            self.http_status,
            self.json
        );
        Ok(())
    }
}
