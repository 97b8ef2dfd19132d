//! How each cloud's refusals are judged. Every test gives credentials and loopback endpoints.

use allhands_rendezvous::StoreErrorKind::{Denied, Invalid, Unavailable};
use allhands_rendezvous::open;

use crate::fails;
use crate::support::{in_child_with, mock, reply};

/// An endpoint that refuses each key in the way that the key names.
fn refusing_endpoint() -> String {
    let address = mock(|request| {
        let (status, code) = match request.target.split('?').next()?.rsplit(['/', 'F']).next()? {
            "absent" => (404, "NoSuchKey"),
            "bucket" => (404, "NoSuchBucket"),
            "container" => (404, "ContainerNotFound"),
            "busy" => (503, "SlowDown"),
            "forbidden" => (403, "SignatureDoesNotMatch"),
            _ => return None,
        };
        reply(
            status,
            format!(
                "<Error><Code>{code}</Code><Message>hunter22</Message><Signed>echo</Signed></Error>"
            ),
        )
    });
    format!("http://{address}")
}

async fn refusals_are_told_apart(url: &str) {
    let store = open(url, None).unwrap();
    assert_eq!(store.get("absent").await.unwrap(), None);
    fails(store.get("bucket").await, Invalid, &[url, "NoSuchBucket"]);
    fails(store.get("container").await, Invalid, &["ContainerNotFound"]);
    fails(store.set("busy", b"1").await, Unavailable, &["503"]);
    fails(store.get("reset").await, Unavailable, &["reset"]);
    let text = fails(store.set("forbidden", b"1").await, Denied, &["SignatureDoesNotMatch"]);
    assert!(!text.contains("hunter22") && !text.contains("echo"), "{text}");
}

#[cfg(feature = "s3")]
mod s3 {
    use super::*;
    use crate::support::s3_variables;

    #[tokio::test]
    async fn tells_refusals_apart() {
        if in_child_with(&s3_variables(&refusing_endpoint(), "hunter22")) {
            refusals_are_told_apart("s3://bucket/folder").await;
        }
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_token_service_that_throttles_is_a_passing_fault() {
        // It refuses in the way that the token names.
        let service = mock(|request| {
            let code = request.target.split_once("WebIdentityToken=")?.1.split('&').next()?;
            reply(400, format!("<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"))
        });
        let (service, certificate) = crate::https::terminate_tls(service);
        let [roots, token] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&roots, certificate).unwrap();
        if in_child_with(&[
            ("SSL_CERT_FILE", roots.path().to_str().unwrap()),
            ("AWS_ENDPOINT", &service),
            ("AWS_ENDPOINT_URL_STS", &service),
            ("AWS_METADATA_ENDPOINT", &service),
            ("AWS_ROLE_ARN", "role"),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", token.path().to_str().unwrap()),
        ]) {
            for (code, kind) in [
                ("Throttling", Unavailable),
                ("RequestLimitExceeded", Unavailable),
                ("IDPCommunicationError", Unavailable),
                ("InvalidIdentityToken", Invalid),
            ] {
                std::fs::write(std::env::var("AWS_WEB_IDENTITY_TOKEN_FILE").unwrap(), code)
                    .unwrap();
                fails(open("s3://bucket", None).unwrap().get("key").await, kind, &["400", code]);
            }
        }
    }

    async fn is_refused_with(name: &str, value: &str) {
        let endpoint = refusing_endpoint();
        if in_child_with(&[s3_variables(&endpoint, "password"), vec![(name, value)]].concat()) {
            fails(open("s3://bucket", None).unwrap().get("absent").await, Invalid, &[name]);
        }
    }

    #[tokio::test]
    async fn an_endpoint_with_no_scheme_is_refused() {
        is_refused_with("AWS_ENDPOINT", "localhost:1").await;
    }

    #[tokio::test]
    async fn a_key_with_a_line_break_is_refused() {
        is_refused_with("AWS_ACCESS_KEY_ID", "a\nb").await;
    }

    #[tokio::test]
    async fn plain_http_must_be_allowed() {
        is_refused_with("AWS_ALLOW_HTTP", "false").await;
    }
}

#[cfg(feature = "gcs")]
#[tokio::test]
async fn google_tells_refusals_apart() {
    let key = format!(
        r#"{{"gcs_base_url": "{}", "disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}}"#,
        refusing_endpoint()
    );
    let variables = [
        ("GOOGLE_SERVICE_ACCOUNT_KEY", &*key),
        ("GOOGLE_ALLOW_HTTP", "true"),
        ("GOOGLE_TEST_TOKEN", "hunter22"),
    ];
    if in_child_with(&variables) {
        refusals_are_told_apart("gs://bucket/folder").await;
    }
}

#[cfg(feature = "azure")]
#[tokio::test]
async fn azure_tells_refusals_apart() {
    let endpoint = refusing_endpoint();
    let variables = [
        ("AZURE_STORAGE_ENDPOINT", &*endpoint),
        ("AZURE_ALLOW_HTTP", "true"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_STORAGE_ACCOUNT_KEY", "hunter22"),
    ];
    if in_child_with(&variables) {
        refusals_are_told_apart("az://container/folder").await;
    }
}

#[cfg(feature = "azure")]
#[tokio::test]
async fn azures_managed_identity_is_asked_again_after_404_and_410() {
    let statuses = std::sync::Mutex::new([404, 410].into_iter());
    let identity = mock(move |_| match statuses.lock().unwrap().next() {
        Some(status) => reply(status, r#"{"error": "unknown", "error_description": "Updating"}"#),
        None => reply(200, r#"{"access_token": "token", "expires_on": "99999999999"}"#),
    });
    let (endpoint, identity) = (refusing_endpoint(), format!("http://{identity}"));
    let variables = [
        ("AZURE_STORAGE_ENDPOINT", &*endpoint),
        ("AZURE_MSI_ENDPOINT", &*identity),
        ("AZURE_ALLOW_HTTP", "true"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
    ];
    if in_child_with(&variables) {
        let store = open("az://container/folder", None).unwrap();
        fails(store.get("absent").await, Unavailable, &["token service", "404", "Updating"]);
        fails(store.get("absent").await, Unavailable, &["410"]);
        assert_eq!(store.get("absent").await.unwrap(), None);
    }
}

#[cfg(feature = "azure")]
#[tokio::test]
async fn azures_token_service_is_quoted_without_secrets() {
    let authority = mock(|_| {
        let description =
            r"AADSTS7000215: Invalid secret hunter22 or 'eyJhbGci.e30.c2ln'.\r\nTrace";
        let fields = format!(r#""error_description": "{description}", "request": "echo""#);
        reply(401, format!(r#"{{"error": "invalid_client", {fields}}}"#))
    });
    let (endpoint, authority) = (refusing_endpoint(), format!("http://{authority}"));
    let variables = [
        ("AZURE_STORAGE_ENDPOINT", &*endpoint),
        ("AZURE_AUTHORITY_HOST", &*authority),
        ("AZURE_MSI_ENDPOINT", &*authority),
        ("AZURE_ALLOW_HTTP", "true"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ("AZURE_TENANT_ID", "tenant"),
        ("AZURE_CLIENT_ID", "client"),
        ("AZURE_CLIENT_SECRET", "hunter22"),
    ];
    if in_child_with(&variables) {
        let outcome = open("az://container/folder", None).unwrap().get("absent").await;
        let text = fails(outcome, Denied, &["invalid_client", "AADSTS7000215: Invalid secret"]);
        assert!(["hunter22", "eyJ", "echo"].iter().all(|it| !text.contains(it)), "{text}");
    }
}

#[cfg(feature = "gcs")]
#[tokio::test]
async fn googles_json_gives_the_cause() {
    let endpoint = mock(|request| match request.target.ends_with("oauth") {
        true => reply(400, r#"{"error": "invalid_grant", "error_description": "Account gone"}"#),
        false => reply(403, r#"{"error": {"status": "PERMISSION_DENIED", "message": "No role"}}"#),
    });
    let key = format!(
        r#"{{"gcs_base_url": "http://{endpoint}", "disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}}"#,
    );
    if in_child_with(&[("GOOGLE_SERVICE_ACCOUNT_KEY", &*key), ("GOOGLE_ALLOW_HTTP", "true")]) {
        let store = open("gs://bucket/folder", None).unwrap();
        fails(store.get("oauth").await, Invalid, &["invalid_grant: Account gone"]);
        fails(store.get("api").await, Denied, &["PERMISSION_DENIED: No role"]);
    }
}
