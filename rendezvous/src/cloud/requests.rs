//! Carries object_store's requests on this crate's HTTP client.
//!
//! object_store's own errors hide a reply's status, take a missing bucket for a missing key, and
//! quote bodies that echo the signed request with its session token. So refusals are judged here.

use std::time::Duration;

use async_trait::async_trait;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use reqwest::{Client, Method, NoProxy, Proxy, StatusCode};
use tokio::sync::OnceCell;

use crate::error::{Result, StoreError, StoreErrorKind, excerpt};
use crate::http::client::{builder, failed, kind_of_status, send};

/// A host that is not in a cloud gets no answer from the address of the metadata service.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// AWS sends these, and the many spellings of "Throttling", under statuses such as 400.
const PASSING: [&str; 9] = [
    "BandwidthLimitExceeded",
    "IDPCommunicationError",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "TooManyRequestsException",
];

#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Requests { options: options.clone(), clients: Default::default() }))
    }
}

#[derive(Debug)]
struct Requests {
    options: ClientOptions,
    /// For http and for https.
    clients: [OnceCell<Client>; 2],
}

#[async_trait]
impl HttpService for Requests {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        self.send(request)
            .await
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error.about(host)))
    }
}

impl Requests {
    fn client(&self, secure: bool) -> Result<Client> {
        let option = |key| self.options.get_config_value(&key);
        let allow_http =
            option(ClientConfigKey::AllowHttp).unwrap_or_default().to_ascii_lowercase();
        if !secure && !["1", "true", "on", "yes", "y"].contains(&allow_http.as_str()) {
            return Err(StoreError::invalid(
                "an http:// endpoint needs AWS_ALLOW_HTTP, GOOGLE_ALLOW_HTTP or AZURE_ALLOW_HTTP set to true",
            ));
        }
        let mut builder = builder(secure)?.connect_timeout(CONNECT_TIMEOUT);
        if let Some(url) = option(ClientConfigKey::ProxyUrl) {
            let excluded = option(ClientConfigKey::ProxyExcludes)
                .and_then(|hosts| NoProxy::from_string(&hosts));
            builder = builder.proxy(Proxy::all(url).map_err(failed)?.no_proxy(excluded));
        }
        builder.build().map_err(failed)
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse> {
        let secure = request.uri().scheme_str() == Some("https");
        let client = self.clients[usize::from(secure)]
            .get_or_try_init(|| async { self.client(secure) })
            .await?;
        // object_store falls back to the older metadata protocol when it sees this one refused.
        let has_fallback = request.headers().contains_key("x-aws-ec2-metadata-token-ttl-seconds");
        let service = Service::of(&request);
        let (head, body) = request.into_parts();
        let body =
            http_body_util::BodyExt::collect(body).await.map_err(StoreError::invalid)?.to_bytes();
        let request =
            client.request(head.method, head.uri.to_string()).headers(head.headers).body(body);
        let reply = send(request).await?;
        if !(has_fallback && reply.status == StatusCode::FORBIDDEN) {
            judge(service, reply.status, &reply.body)?;
        }
        let mut response = HttpResponse::new(reply.body.into());
        (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
        Ok(response)
    }
}

/// Who answers a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    /// The storage itself, where 404 stands for a missing key.
    Storage,
    /// Azure's managed identity, which answers 404 or 410 while it starts or is updated.
    AzureIdentity,
    /// Any other source of tokens.
    Tokens,
}

impl Service {
    fn of(request: &HttpRequest) -> Self {
        let has = |header| request.headers().contains_key(header);
        // Storage is only read, written and deleted, while OAuth asks for tokens by POST.
        if has("metadata") {
            Self::AzureIdentity
        } else if has("metadata-flavor") || request.method() == Method::POST {
            Self::Tokens
        } else {
            Self::Storage
        }
    }
}

/// The fields of a refusal that say why. No other is shown, since it may echo the request.
struct Cause {
    code: Option<String>,
    message: Option<String>,
}

impl Cause {
    /// Storage answers in XML, and the token services of Azure and Google in JSON.
    fn read(body: &[u8]) -> Self {
        if let Ok(json) = serde_json::from_slice::<serde_json::Value>(body) {
            let first = |paths: &[&str]| {
                paths.iter().find_map(|path| json.pointer(path)?.as_str()).map(str::to_owned)
            };
            return Self {
                code: first(&["/error", "/error/status", "/error/code"]),
                message: first(&["/error_description", "/error/message", "/message"]),
            };
        }
        let body = String::from_utf8_lossy(body);
        let element =
            |tag: &str| Some(body.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0.to_owned());
        Self { code: element("Code"), message: element("Message") }
    }
}

/// Passes a success or a missing key, and turns any other reply into an error.
pub(crate) fn judge(service: Service, status: StatusCode, body: &[u8]) -> Result<()> {
    if status.is_success() {
        return Ok(());
    }
    let Cause { code, message } = Cause::read(body);
    let is_absent = matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE);
    let kind = match code.as_deref() {
        Some("NoSuchBucket" | "ContainerNotFound") => StoreErrorKind::Invalid,
        _ if service == Service::AzureIdentity && is_absent => StoreErrorKind::Unavailable,
        _ if service == Service::Storage && status == StatusCode::NOT_FOUND => return Ok(()),
        Some(code) if code.contains("Throttl") || PASSING.contains(&code) => {
            StoreErrorKind::Unavailable
        }
        Some("ExpiredToken" | "InvalidToken") => StoreErrorKind::Denied,
        _ => kind_of_status(status),
    };
    let who = if service == Service::Storage { "the server" } else { "the token service" };
    let mut parts = vec![format!("{who} answered {status}")];
    parts.extend([code, message].iter().flatten().map(|text| hide_tokens(&excerpt(text))));
    Err(StoreError::new(kind, parts.join(": ")))
}

/// Hides JSON Web Tokens, which all begin alike. A token service may quote the assertion that it
/// refuses, and that came from a file or was signed here, so it is not among the known secrets.
fn hide_tokens(text: &str) -> String {
    let words = text.split(' ').map(|word| if word.contains("eyJ") { "***" } else { word });
    words.collect::<Vec<_>>().join(" ")
}
