//! The HTTP client of `freshet load`, which asks for a table's columns and sends the file.

use std::env;
use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use freshet_env::tls::{self, CertificateAuthority};
use serde_json::Value;
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, SendBody};
use url::Url;

use super::HttpHeaders;
use super::args::LoadArgs;
use crate::tools::args::PASSWORD_VARIABLE;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than a frontend takes to report that its cluster is down.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls a frontend's HTTP routes for one table.
pub struct StreamLoadClient {
    agent: Agent,
    /// The common prefix of the routes: `.../api/DB/TABLE`.
    url: Url,
    authorization: String,
}

impl StreamLoadClient {
    pub fn new(load: &LoadArgs) -> Result<Self> {
        let mut config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(ANSWER_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT));
        let mut scheme = "http";
        if let Some(path) = &load.login.tls_ca {
            let trusted = CertificateAuthority::read(path)?;
            let roots = trusted.certificates.iter();
            let roots = roots.map(|der| Certificate::from_der(der).to_owned());
            let tls = TlsConfig::builder()
                .unversioned_rustls_crypto_provider(tls::provider())
                .root_certs(RootCerts::from(roots));
            (config, scheme) = (config.tls_config(tls.build()), "https");
        }
        let (host, port) = (&load.login.host, load.http_port);
        let url = Url::parse(&format!("{scheme}://{host}:{port}/api"));
        let mut url = url.with_context(|| format!("{host} is not a host's name or address"))?;
        (url.path_segments_mut().expect("it has a host"))
            .extend([&load.table.database, &load.table.table]);
        let password = env::var(PASSWORD_VARIABLE).unwrap_or_default();
        let credentials = BASE64_STANDARD.encode(format!("{}:{password}", load.login.user));
        Ok(Self {
            agent: config.build().into(),
            url,
            authorization: format!("Basic {credentials}"),
        })
    }

    pub fn columns(&self) -> Result<Vec<String>> {
        let request = self.agent.get(format!("{}/_schema", self.url));
        let response = request.header("authorization", &self.authorization).call();
        let reply = read_reply(response.with_context(|| self.unreachable())?)?;
        ensure!(
            reply["code"] == 0,
            "{}",
            reply["msg"].as_str().unwrap_or_default()
        );
        let columns = reply["data"]["properties"].as_array().into_iter().flatten();
        Ok(columns
            .filter_map(|column| Some(column["name"].as_str()?.to_owned()))
            .collect())
    }

    /// Sends the file as a Stream Load. The request does not ask for a redirect to a backend, since
    /// the client may be unable to reach one.
    pub fn send(&self, headers: &HttpHeaders, mut file: impl Read, seconds: u64) -> Result<Value> {
        let timeout = Duration::from_secs(seconds).saturating_add(ANSWER_TIMEOUT);
        let request = self.agent.put(format!("{}/_stream_load", self.url));
        let mut request = request.config().timeout_global(Some(timeout)).build();
        for (name, value) in headers {
            request = request.header(*name, value.as_bytes());
        }
        let request = request.header("authorization", &self.authorization);
        match request.send(SendBody::from_reader(&mut file)) {
            Err(ureq::Error::Io(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                Err(cause).context(self.unreachable())
            }
            sent => read_reply(
                sent.context("the load got no answer, so it may or may not have committed")?,
            ),
        }
    }

    fn unreachable(&self) -> String {
        let address = self.url.authority();
        format!("nothing was loaded: cannot reach a frontend at {address}")
    }
}

fn read_reply(mut response: Response<Body>) -> Result<Value> {
    let (status, text) = (response.status(), response.body_mut().read_to_string()?);
    let reply: Value = serde_json::from_str(&text)
        .ok()
        .with_context(|| format!("the answer is not a frontend's: {status} {text:.200}"))?;
    let message = reply["msg"].as_str().or(reply["Message"].as_str());
    // A load that is denied access has no distinct HTTP status, so look at the message.
    if let Some(message) = message.filter(|it| it.starts_with("Access denied")) {
        bail!("{message}; see --user and {PASSWORD_VARIABLE}");
    }
    Ok(reply)
}
