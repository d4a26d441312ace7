//! A Stream Load client.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use ureq::{Agent, AsSendBody};

use crate::PATIENCE;

/// One request, as `root` unless told otherwise.
pub struct Load {
    port: u16,
    path: String,
    headers: BTreeMap<&'static str, String>,
}

#[derive(Debug)]
pub struct LoadReply {
    pub http_status: u16,
    /// Null if the body is not JSON.
    pub json: Value,
}

impl Load {
    pub fn new(port: u16, database: &str, table: &str) -> Self {
        let load = Self {
            port,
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

    /// An error means that there was no answer. Text and bytes go with their length, a reader in chunks.
    pub fn send(&self, body: impl AsSendBody) -> Result<LoadReply> {
        let agent: Agent = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE))
            .build()
            .into();
        let mut request = agent.put(format!("http://127.0.0.1:{}{}", self.port, self.path));
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let mut response = request.send(body).context("no answer to the load")?;
        let text = response.body_mut().read_to_string()?;
        Ok(LoadReply {
            http_status: response.status().as_u16(),
            json: serde_json::from_str(&text).unwrap_or_default(),
        })
    }

    /// Sends `start` as it is and hangs up, then waits for the server to hang up too. The caller
    /// supplies the header that frames the body.
    pub fn send_and_hang_up(&self, start: &str) -> Result<()> {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        write!(socket, "PUT {} HTTP/1.1\r\nhost: 127.0.0.1\r\n", self.path)?;
        for (name, value) in &self.headers {
            write!(socket, "{name}: {value}\r\n")?;
        }
        write!(socket, "\r\n{start}")?;
        socket.shutdown(Shutdown::Write)?;
        // A reset is as good as a close.
        let _ = socket.read_to_end(&mut Vec::new());
        Ok(())
    }
}

impl LoadReply {
    pub fn status(&self) -> &str {
        self.json["Status"].as_str().unwrap_or_default()
    }

    pub fn message(&self) -> &str {
        self.json["Message"].as_str().unwrap_or_default()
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
