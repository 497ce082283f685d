//! An empty prefix on each kind of server, with dummy credentials.

use std::sync::Arc;

use object_store::ObjectStore;
use object_store::aws::AmazonS3Builder;
use object_store::prefix::PrefixStore;
use segue::format::Uuid;
use segue::storage::{Bucket, StoreOptions};

use super::servers::{BUCKET, REGION, aimed, assert_confined, minio};

const MINIO_KEY: (&str, &str) = ("segue-test", "segue-test-secret");

#[cfg(feature = "azure")]
const AZURITE_KEY: &str = "c2VndWUtdGVzdC1zZWNyZXQ=";

enum Kind {
    S3,
    Minio,
    #[cfg(feature = "gcs")]
    Google(super::servers::ModelS3),
    #[cfg(feature = "azure")]
    Azure,
}

/// A prefix of [`BUCKET`] that no other test uses, on a server that tests may share.
pub struct Scratch {
    kind: Kind,
    endpoint: String,
    prefix: String,
}

impl Scratch {
    fn new(kind: Kind, endpoint: String) -> Self {
        assert_confined(&endpoint);
        Self {
            kind,
            endpoint,
            prefix: Uuid::random().to_string(),
        }
    }

    pub fn on(endpoint: &str) -> Self {
        Self::new(Kind::S3, endpoint.to_owned())
    }

    pub fn localstack() -> Self {
        Self::on(&super::servers::localstack())
    }

    pub fn minio() -> Self {
        Self::new(Kind::Minio, minio())
    }

    #[cfg(feature = "gcs")]
    pub fn google_model() -> Self {
        let model = super::servers::ModelS3::start();
        let endpoint = model.endpoint();
        Self::new(Kind::Google(model), endpoint)
    }

    #[cfg(feature = "azure")]
    pub fn azurite() -> Self {
        Self::new(Kind::Azure, super::servers::exported("SEGUE_TEST_AZURITE"))
    }

    pub fn url(&self) -> String {
        let scheme = match self.kind {
            Kind::S3 | Kind::Minio => "s3",
            #[cfg(feature = "gcs")]
            Kind::Google(_) => "gs",
            #[cfg(feature = "azure")]
            Kind::Azure => "az",
        };
        format!("{scheme}://{BUCKET}/{}", self.prefix)
    }

    pub fn aim(&self, options: StoreOptions) -> StoreOptions {
        let endpoint = &self.endpoint;
        match self.kind {
            Kind::S3 => aimed(endpoint, options),
            Kind::Minio => aimed(endpoint, options).access_key(MINIO_KEY.0, MINIO_KEY.1),
            #[cfg(feature = "gcs")]
            Kind::Google(_) => options.endpoint(endpoint).set("bearer_token", "test"),
            #[cfg(feature = "azure")]
            Kind::Azure => options.set(
                "connection_string",
                format!("AccountName=segue;AccountKey={AZURITE_KEY};BlobEndpoint={endpoint}/segue"),
            ),
        }
    }

    pub async fn open(&self, options: StoreOptions) -> Bucket {
        Bucket::open(&self.url(), &self.aim(options)).await.unwrap()
    }

    /// Its objects, through a client that is not segue's.
    pub fn objects(&self) -> Arc<dyn ObjectStore> {
        let s3 = |(id, secret)| {
            let store = AmazonS3Builder::new()
                .with_endpoint(&self.endpoint)
                .with_allow_http(true)
                .with_region(REGION)
                .with_bucket_name(BUCKET)
                .with_access_key_id(id)
                .with_secret_access_key(secret);
            Arc::new(store.build().unwrap())
        };
        let store: Arc<dyn ObjectStore> = match &self.kind {
            Kind::S3 => s3(("test", "test")),
            Kind::Minio => s3(MINIO_KEY),
            #[cfg(feature = "gcs")]
            Kind::Google(model) => Arc::new(
                object_store::local::LocalFileSystem::new_with_prefix(model.folder()).unwrap(),
            ),
            #[cfg(feature = "azure")]
            Kind::Azure => {
                let store = object_store::azure::MicrosoftAzureBuilder::new()
                    .with_endpoint(format!("{}/segue", self.endpoint))
                    .with_allow_http(true)
                    .with_account("segue")
                    .with_access_key(AZURITE_KEY)
                    .with_container_name(BUCKET);
                Arc::new(store.build().unwrap())
            }
        };
        Arc::new(PrefixStore::new(store, self.prefix.as_str()))
    }
}
