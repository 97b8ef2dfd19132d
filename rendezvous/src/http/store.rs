//! The client of the HTTP store.

use std::time::Duration;

use async_trait::async_trait;
use hmac::Mac;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, RequestBuilder, StatusCode};
use url::Url;

use super::client::{Direct, send};
use crate::backend::Backend;
use crate::error::{Result, StoreError};

pub(crate) struct Http {
    client: Direct,
    scope: Url,
    token: Option<String>,
}

impl Http {
    pub(crate) fn new(mut scope: Url, secret: Option<&str>) -> Result<Self> {
        if scope.query().is_some() {
            return Err(StoreError::invalid("the HTTP store takes no query"));
        }
        // Plain servers insist on two path segments.
        let path = match scope.path().trim_end_matches('/') {
            "" => "/allhands".to_owned(),
            path => path.to_owned(),
        };
        scope.set_path(&path);
        // A user in the URL becomes basic authentication, which takes the same header.
        let secret = secret.filter(|_| scope.username().is_empty() && scope.password().is_none());
        let token = secret.map(|secret| hex::encode(super::token(secret).finalize().into_bytes()));
        Ok(Self { client: Direct::new(scope.scheme() == "https"), scope, token })
    }

    async fn request(&self, method: Method, name: &str) -> Result<RequestBuilder> {
        let request = self.client.get().await?.request(method, format!("{}/{name}", self.scope));
        Ok(self.token.iter().fold(request, RequestBuilder::bearer_auth))
    }
}

#[async_trait]
impl Backend for Http {
    async fn write(&self, name: &str, value: &[u8]) -> Result<()> {
        // Plain servers need the length even of an empty body.
        let request = self.request(Method::PUT, name).await?.header(CONTENT_LENGTH, value.len());
        let reply = send(request.body(value.to_vec())).await?;
        if reply.status.is_success() { Ok(()) } else { Err(reply.refusal()) }
    }

    async fn read(&self, name: &str, hold: Duration) -> Result<Option<Vec<u8>>> {
        let mut request = self.request(Method::GET, name).await?;
        if hold.as_secs() > 0 {
            request = request.header("prefer", format!("wait={}", hold.as_secs()));
        }
        let reply = send(request).await?;
        match reply.status {
            StatusCode::OK => Ok(Some(reply.body)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(reply.refusal()),
        }
    }

    async fn remove(&self, name: &str) -> Result<()> {
        let reply = send(self.request(Method::DELETE, name).await?).await?;
        let gone = reply.status.is_success() || reply.status == StatusCode::NOT_FOUND;
        if gone { Ok(()) } else { Err(reply.refusal()) }
    }

    fn secrets(&self) -> Vec<String> {
        self.token.iter().cloned().collect()
    }
}
