//! Tests of TLS on every port, and of root's initial password.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use freshet_integration_tests::{ChildProcess, Client, Cluster, TEST_TIMEOUT, Topology};
use libtest_mimic::Trial;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::servers::{ALWAYS_IN_STAGES, PROGRAM, trial};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("tls::every_port", every_port),
        trial("tls::bad_files_stop_the_start", bad_files_stop_the_start),
        trial("tls::may_be_required", may_be_required),
        trial("access::root_password", root_password),
    ]
}

/// A new authority, and a certificate for 127.0.0.1 that it has signed.
struct TestCertificates {
    directory: TempDir,
    authority: CertificateDer<'static>,
}

impl TestCertificates {
    fn new() -> Result<Self> {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters
            .distinguished_name
            .push(DnType::CommonName, "authority");
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let own = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &issuer)?;
        let made = Self {
            directory: TempDir::new()?,
            authority: issuer.der().clone(),
        };
        fs::write(made.file("ca"), issuer.pem())?;
        fs::write(made.file("cert"), own.pem())?;
        fs::write(made.file("key"), key.serialize_pem())?;
        Ok(made)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn setting(&self, name: &str) -> String {
        format!("tls_{name} = {}\n", self.file(name).display())
    }

    fn settings(&self) -> String {
        ["cert", "key", "ca"]
            .map(|name| self.setting(name))
            .concat()
    }

    fn secure(&self, socket: TcpStream) -> Result<StreamOwned<ClientConnection, TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.clone())?;
        let config = ClientConfig::builder_with_provider(freshet_env::tls::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = Arc::new(config.with_no_client_auth());
        let connection = ClientConnection::new(config, Ipv4Addr::LOCALHOST.into())?;
        Ok(StreamOwned::new(connection, socket))
    }
}

fn connect(port: u16) -> Result<TcpStream> {
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_read_timeout(Some(TEST_TIMEOUT))?;
    Ok(socket)
}

/// Requests `/api/health`. The reply is empty if there is no answer.
fn health(mut socket: impl Read + Write) -> Result<String> {
    socket.write_all(b"GET /api/health HTTP/1.1\r\nhost: node\r\nconnection: close\r\n\r\n")?;
    let mut reply = Vec::new();
    let _ = socket.read_to_end(&mut reply);
    Ok(String::from_utf8_lossy(&reply).into_owned())
}

fn every_port() -> Result<()> {
    let ours = TestCertificates::new()?;
    let settings = ours.settings() + ALWAYS_IN_STAGES;
    let cluster = Cluster::prepare(Path::new(PROGRAM), Topology::Replicated, &settings)?;
    cluster.with_logs(|cluster| {
        cluster.restart_all()?;
        let database = cluster.create_database()?;
        let mut client = database.connect()?;
        client.execute(r#"CREATE TABLE t AS SELECT number FROM numbers("number" = "100")"#)?;
        client.execute("INSERT INTO t SELECT * FROM t")?;
        client.expect_rows(
            "SELECT COUNT(DISTINCT number), COUNT(*) FROM t",
            &["100 | 200"],
        )?;

        for port in (0..cluster.node_count()).map(|node| cluster.ports(node).http) {
            // A client that never begins its handshake holds up no other.
            let _silent = connect(port)?;
            ensure!(health(ours.secure(connect(port)?)?)?.ends_with("ready\n"));
            ensure!(!health(connect(port)?)?.contains("HTTP"));
        }

        let status = |authority: &TestCertificates| {
            let file = authority.file("ca").display().to_string();
            cluster.admin(&["status", "--tls-ca", &file])
        };
        ensure!(status(&ours)?.status.success());
        let doubted = status(&TestCertificates::new()?)?;
        ensure!(doubted.stderr.contains("certificate"), "{doubted:?}");
        ensure!(!cluster.admin(&["status"])?.status.success());

        let file = ours.file("rows.csv");
        fs::write(&file, "number\n7\n")?;
        let mut load = cluster.command();
        load.args(["load", &format!("{}.t", database.name)])
            .arg(file);
        load.arg(format!("--http-port={}", cluster.ports(0).http));
        let loaded = load.arg("--tls-ca").arg(ours.file("ca")).output()?;
        ensure!(loaded.status.success(), "{loaded:?}");

        let mut socket = connect(cluster.ports(0).query.context("it is a backend")?)?;
        let mut header = [0; 4];
        socket.read_exact(&mut header)?;
        socket.read_exact(&mut vec![0; header[0].into()])?;
        // MySQL's SSLRequest: a header, the flags PROTOCOL_41 and SSL, and fields that may be zero.
        socket.write_all(&[&[32, 0, 0, 1, 0, 0x0a][..], &[0; 30]].concat())?;
        let StreamOwned { mut conn, mut sock } = ours.secure(socket)?;
        conn.complete_io(&mut sock)?;
        ensure!(conn.peer_certificates().is_some() && !conn.is_handshaking());
        Ok(())
    })?;
    cluster.check_no_panic()
}

fn may_be_required() -> Result<()> {
    let ours = TestCertificates::new()?;
    let settings = ours.settings() + "require_secure_transport = true";
    let cluster = Cluster::prepare(Path::new(PROGRAM), Topology::Standalone, &settings)?;
    cluster.restart_all()?;
    let refusal = cluster.connect().err().context("the login succeeded")?;
    ensure!(format!("{refusal:#}").contains("3159"), "{refusal:#}");
    Ok(())
}

fn bad_files_stop_the_start() -> Result<()> {
    let (ours, others) = (TestCertificates::new()?, TestCertificates::new()?);
    let (certificate, authority) = (ours.setting("cert"), ours.setting("ca"));
    for (key, cause) in [
        (String::new(), "needs all three"),
        (others.setting("key"), "cannot be used with"),
        (
            certificate.replace("tls_cert", "tls_key"),
            "no unencrypted private key",
        ),
        ("tls_key = absent.pem".to_owned(), "absent.pem"),
    ] {
        let settings = format!("{certificate}{authority}{key}");
        let cluster = Cluster::prepare(Path::new(PROGRAM), Topology::Standalone, &settings)?;
        cluster.launch(0)?;
        let exit = cluster.wait_for_exit(0)?;
        ensure!(
            !exit.status.success() && exit.stderr.contains(cause),
            "{exit:?}"
        );
    }
    Ok(())
}

/// FRESHET_ROOT_PASSWORD takes effect only at the first start.
fn root_password() -> Result<()> {
    let cluster = Cluster::prepare(Path::new(PROGRAM), Topology::Standalone, "")?;
    for password in ["first", "second"] {
        let mut command = cluster.command();
        command.args([
            "standalone",
            "--query-port=0",
            "--http-port=0",
            "--rpc-port=0",
        ]);
        command.arg("--data-dir").arg(cluster.data_directory(0));
        let mut server = ChildProcess::spawn(command.env("FRESHET_ROOT_PASSWORD", password))?;
        let port = server.wait_until_ready()?.query.context("no query port")?;
        let logs_in = |password| Client::log_in(port, "root", password, None).is_ok();
        ensure!(["", "first", "second"].map(logs_in) == [false, true, false]);
        server.terminate()?;
    }
    Ok(())
}
