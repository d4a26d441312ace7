//! Reads and writes a backup's files, in a folder on this machine or under a prefix in S3.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use freshet_env::durable;
use object_store::aws::AmazonS3Builder;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;
use url::Url;

/// Each entry lists the variables of one source of credentials, which must all be set. With no
/// source, `object_store` would query an address that exists only in EC2, and fail with a confusing
/// error.
const CREDENTIAL_VARIABLES: [&[&str]; 5] = [
    &["AWS_ACCESS_KEY_ID"],
    &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &[
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ],
    &["AWS_METADATA_ENDPOINT"],
];

#[derive(Clone)]
pub enum BackupStore {
    /// A folder does not go through [`ObjectStore`], whose implementation for files never syncs.
    Folder(PathBuf),
    S3(Arc<dyn ObjectStore>),
}

impl BackupStore {
    pub fn at(url: &str) -> Result<Self> {
        ensure!(!url.is_empty(), "the URL is empty");
        match url.split_once("://") {
            None => Ok(Self::Folder(url.into())),
            Some(("file", _)) => {
                let path = Url::parse(url)?.to_file_path();
                let not_local = |()| anyhow!("a file URL has the form file:///PATH");
                path.map(Self::Folder).map_err(not_local)
            }
            Some(("s3", place)) => Self::s3(place),
            Some((scheme, _)) => bail!("{scheme}:// is not supported: give a folder or s3://"),
        }
    }

    fn s3(place: &str) -> Result<Self> {
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        ensure!(
            !bucket.is_empty() && bucket.chars().all(is_plain),
            "{bucket:?} is not a bucket's name"
        );
        let prefix = object_store::path::Path::parse(prefix)?;
        let are_set = |names: &&[&str]| names.iter().all(|name| env::var(name).is_ok());
        ensure!(
            CREDENTIAL_VARIABLES.iter().any(are_set),
            "there are no credentials for S3: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        // This only permits plain HTTP. It is used only if the endpoint's URL asks for it.
        let s3 = AmazonS3Builder::from_env().with_allow_http(true);
        let s3 = s3.with_bucket_name(bucket).build()?;
        Ok(Self::S3(Arc::new(PrefixStore::new(s3, prefix))))
    }

    /// Writes a file atomically, and returns once it is durable.
    pub async fn write(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.put(name, bytes, PutMode::Overwrite).await
    }

    /// Like [`Self::write`], but fails if the file exists. `bytes` must be unique to this writer,
    /// because a retried request recognizes its own file by them.
    pub async fn create(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.put(name, bytes, PutMode::Create).await
    }

    async fn put(&self, name: &str, bytes: Vec<u8>, mode: PutMode) -> Result<()> {
        let written = match self.clone() {
            Self::Folder(folder) => {
                let path = folder.join(name);
                let write = move || {
                    durable::create_directory(&folder)?;
                    let mut file = NamedTempFile::new_in(&folder)?;
                    file.write_all(&bytes)?;
                    file.as_file().sync_all()?;
                    let named = match mode {
                        PutMode::Create => file.persist_noclobber(path),
                        _ => file.persist(path),
                    };
                    named.map_err(|failure| failure.error)?;
                    Ok(durable::sync_directory(&folder)?)
                };
                spawn_blocking(write).await?
            }
            Self::S3(s3) => {
                let (bytes, is_conditional) = (Bytes::from(bytes), mode == PutMode::Create);
                match s3
                    .put_opts(&name.into(), bytes.clone().into(), mode.into())
                    .await
                {
                    Ok(_) => Ok(()),
                    // If the reply to a PUT is lost, `object_store` sends it again, and the retry
                    // fails because the first attempt created the object.
                    Err(_)
                        if is_conditional && self.read(name).await.is_ok_and(|it| it == bytes) =>
                    {
                        Ok(())
                    }
                    Err(cause) => Err(without_sources(cause)),
                }
            }
        };
        written.with_context(|| format!("cannot write {name}"))
    }

    pub async fn read(&self, name: &str) -> Result<Bytes> {
        let bytes = match self {
            Self::Folder(folder) => (tokio::fs::read(folder.join(name)).await)
                .map(Bytes::from)
                .map_err(anyhow::Error::from),
            Self::S3(s3) => {
                let read = async { s3.get(&name.into()).await?.bytes().await };
                read.await.map_err(without_sources)
            }
        };
        bytes.with_context(|| format!("cannot read {name}"))
    }

    pub async fn has(&self, name: &str) -> Result<bool> {
        match self {
            Self::Folder(folder) => match tokio::fs::metadata(folder.join(name)).await {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
                found => Ok(found.map(|_| true)?),
            },
            Self::S3(s3) => match s3.head(&name.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(false),
                found => found.map(|_| true).map_err(without_sources),
            },
        }
    }
}

/// Drops the error's chain of sources, which the message of `object_store` already includes.
fn without_sources(error: object_store::Error) -> anyhow::Error {
    anyhow!("{error}")
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use axum::http::{Method, StatusCode};

    use super::*;

    /// A mock S3 server that holds one object. It stores the first PUT, but replies with an error.
    async fn s3_that_fails_after_storing() -> BackupStore {
        let stored = Arc::new(OnceLock::<Bytes>::new());
        let answer = move |method: Method, body: Bytes| async move {
            let headers = [
                ("etag", "\"1\""),
                ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT"),
            ];
            match (method, stored.get()) {
                (Method::GET, Some(object)) => (StatusCode::OK, headers, object.clone()),
                (_, Some(_)) => (StatusCode::PRECONDITION_FAILED, headers, Bytes::new()),
                (_, None) => {
                    stored.get_or_init(|| body);
                    (StatusCode::INTERNAL_SERVER_ERROR, headers, Bytes::new())
                }
            }
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        let s3 = AmazonS3Builder::new()
            .with_endpoint(endpoint)
            .with_allow_http(true);
        let s3 = s3.with_bucket_name("backups").with_skip_signature(true);
        BackupStore::S3(Arc::new(s3.build().unwrap()))
    }

    #[tokio::test]
    async fn a_retried_create_accepts_only_its_own_object() {
        let store = s3_that_fails_after_storing().await;
        store.create("a", b"first".into()).await.unwrap();
        let refusal = store.create("a", b"second".into()).await.unwrap_err();
        assert!(
            format!("{refusal:#}").contains("already exists"),
            "{refusal:#}"
        );
    }

    #[tokio::test]
    async fn only_the_first_of_two_creates_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let store = BackupStore::Folder(folder.path().join("new"));
        store.create("a", b"first".into()).await.unwrap();
        assert!(store.create("a", b"second".into()).await.is_err());
        assert_eq!(store.read("a").await.unwrap(), "first");
    }
}
