//! The HTTP client with which aws-config asks for credentials. Its own would be a second one to compile.

use std::error::Error;

use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use reqwest::redirect::Policy;

#[derive(Debug)]
pub(super) struct SdkClient;

impl HttpClient for SdkClient {
    fn http_connector(
        &self,
        settings: &HttpConnectorSettings,
        _: &RuntimeComponents,
    ) -> SharedHttpConnector {
        SharedHttpConnector::new(Connector(settings.clone()))
    }
}

#[derive(Debug)]
struct Connector(HttpConnectorSettings);

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let settings = self.0.clone();
        HttpConnectorFuture::new(async move {
            send(&settings, request).await.map_err(ConnectorError::io)
        })
    }
}

/// Requests are minutes apart, so no connection is kept.
async fn send(
    settings: &HttpConnectorSettings,
    request: HttpRequest,
) -> Result<HttpResponse, Box<dyn Error + Send + Sync>> {
    let mut client = reqwest::Client::builder().redirect(Policy::none());
    if let Some(timeout) = settings.connect_timeout() {
        client = client.connect_timeout(timeout);
    }
    if let Some(timeout) = settings.read_timeout() {
        client = client.read_timeout(timeout);
    }
    // A machine with no root certificates can still have a role.
    if request.uri().starts_with("http:") {
        client = client.tls_certs_only([]);
    }
    let request = request
        .try_into_http1x()?
        .map(|body| body.bytes().unwrap_or_default().to_vec());
    let response = client.build()?.execute(request.try_into()?).await?;
    let mut answer = http::Response::builder().status(response.status());
    answer
        .headers_mut()
        .into_iter()
        .for_each(|headers| headers.clone_from(response.headers()));
    Ok(answer.body(response.bytes().await?.into())?.try_into()?)
}
