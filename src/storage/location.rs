//! From a URL or a folder name to an object store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use object_store::local::LocalFileSystem;
use url::Url;

use super::StoreOptions;
use super::client::{Backend, Client, Folder};
use super::provider::Cloud;
use crate::{Error, ErrorKind, Result};

/// Where a store is.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Folder(PathBuf),
    /// The prefix is empty or ends in `/`.
    Cloud {
        cloud: Cloud,
        bucket: String,
        prefix: String,
    },
}

impl Location {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let bad = |problem: &str| {
            Error::invalid(format!(
                "{problem}: a store is s3://bucket[/prefix], the same with gs:// or az://, a file:// URL \
                 or a folder"
            ))
        };
        match text.split_once("://") {
            None if text.is_empty() => Err(bad("the store's name is empty")),
            None if is_mistyped_url(text) => Err(bad(
                "the store's name begins like a URL and has no `://` (if it is a folder, put ./ first)",
            )),
            None => Ok(Self::Folder(text.into())),
            Some((scheme, rest)) if let Some(cloud) = Cloud::of_scheme(scheme) => {
                let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
                let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
                if bucket.is_empty() || !bucket.chars().all(legal) {
                    // Not echoed, since what stands there may be `key:secret@bucket`.
                    return Err(bad("the URL has no valid bucket name"));
                }
                let prefix = match path.trim_matches('/') {
                    "" => String::new(),
                    path => format!("{path}/"),
                };
                let bucket = bucket.to_owned();
                Ok(Self::Cloud {
                    cloud,
                    bucket,
                    prefix,
                })
            }
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("file") => Url::parse(text)
                .ok()
                .and_then(|url| url.to_file_path().ok())
                .map(Self::Folder)
                .ok_or_else(|| bad(&format!("{text} does not name an absolute local path"))),
            Some((scheme, _)) => Err(bad(&format!("{scheme}:// is not supported"))),
        }
    }

    /// Sets up a client. It makes no request to the store.
    pub(crate) fn connect(self, options: &StoreOptions) -> BoxFuture<'_, Result<Client>> {
        Box::pin(async move {
            let backend = match self {
                Self::Folder(folder) => {
                    require_folder(&folder, options).await?;
                    let store = LocalFileSystem::new_with_prefix(&folder).map_err(|error| {
                        let message = format!("cannot open the folder {}", folder.display());
                        Error::new(ErrorKind::Io, message).with_source(error)
                    })?;
                    let name = folder.display().to_string();
                    let root = tokio::fs::canonicalize(&folder).await;
                    let root = root.map_err(|error| Error::io("open", &folder, error))?;
                    let mut backend = Backend::new(Arc::new(store.with_fsync(true)), name);
                    backend.folder = Some(Arc::new(Folder::new(root)));
                    backend
                }
                #[cfg(feature = "_cloud")]
                Self::Cloud {
                    cloud,
                    bucket,
                    prefix,
                } => {
                    let mut backend = super::cloud::connect(cloud, &bucket, options).await?;
                    backend.prefix = prefix;
                    backend
                }
                #[cfg(not(feature = "_cloud"))]
                Self::Cloud { cloud, .. } => return Err(cloud.unsupported()),
            };
            Client::new(backend, options)
        })
    }
}

/// Whether `text` looks like `s3:/bucket` or `s3//bucket`, which nobody means as a folder.
fn is_mistyped_url(text: &str) -> bool {
    let scheme = text.split_once(':').or_else(|| text.split_once("//"));
    let known = ["s3", "s3a", "gs", "az", "file", "http", "https"];
    scheme.is_some_and(|(scheme, _)| known.iter().any(|k| scheme.eq_ignore_ascii_case(k)))
}

/// Checks that `folder` exists, or creates it if the options say so.
pub(crate) async fn require_folder(folder: &Path, options: &StoreOptions) -> Result<()> {
    match tokio::fs::metadata(folder).await {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => Err(Error::invalid(format!(
            "{} is not a folder",
            folder.display()
        ))),
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(Error::io("open", folder, error))
        }
        Err(_) if options.create && !options.read_only => tokio::fs::create_dir_all(folder)
            .await
            .map_err(|error| Error::io("create", folder, error)),
        Err(_) => {
            let message = format!("the folder {} does not exist", folder.display());
            Err(Error::new(ErrorKind::StoreNotFound, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_gets_exactly_one_slash() {
        for (text, prefix) in [("s3://b", ""), ("s3://b/", ""), ("s3://b/x/y/", "x/y/")] {
            let bucket = "b".to_owned();
            let prefix = prefix.to_owned();
            assert_eq!(
                Location::parse(text).unwrap(),
                Location::Cloud {
                    cloud: Cloud::S3,
                    bucket,
                    prefix
                }
            );
        }
    }

    #[test]
    fn a_file_url_is_decoded() {
        let folder = Location::parse("file:///tmp/a%20b").unwrap();
        assert_eq!(folder, Location::Folder("/tmp/a b".into()));
    }

    #[test]
    fn a_bad_url_is_refused_without_its_secret() {
        for text in [
            "",
            "s3://",
            "ftp://b",
            "file://host/x",
            "s3://key:hunter2@b",
        ] {
            let error = Location::parse(text).unwrap_err();
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }
}
