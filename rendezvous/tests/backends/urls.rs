use allhands_rendezvous::StoreErrorKind::Invalid;
use allhands_rendezvous::open;

use crate::fails;

#[test]
fn a_bad_url_gets_advice() {
    for (url, advice) in [
        (" ", "give a URL"),
        ("node1:29500", "http://host:port"),
        ("http:/node1", "http://host:port"),
        ("~/store", "in place of ~"),
        ("file://store", "three slashes"),
        ("ftp://node1/store", "unknown scheme; use one of file, tcp, http"),
        ("tcp://node1", "tcp://host:port"),
        ("tcp://node1:99999", "port"),
        ("tcp:///store", "no host"),
    ] {
        fails(open(url, None), Invalid, &[advice]);
    }
}

#[test]
fn a_url_opens_with_no_runtime_or_names_the_feature_to_turn_on() {
    for (scheme, feature, on) in [
        ("http", "http", cfg!(feature = "http")),
        ("https", "https", cfg!(feature = "https")),
        ("hdfs", "hdfs", cfg!(feature = "hdfs")),
        ("webhdfs", "webhdfs", cfg!(feature = "webhdfs")),
        ("swebhdfs", "webhdfs", cfg!(feature = "webhdfs")),
        ("s3", "s3", cfg!(feature = "s3")),
        ("gs", "gcs", cfg!(feature = "gcs")),
        ("az", "azure", cfg!(feature = "azure")),
        ("redis", "redis", cfg!(feature = "redis")),
    ] {
        let outcome = open(&format!("{}://localhost/1", scheme.to_uppercase()), None);
        if on {
            assert_eq!(outcome.unwrap().location(), format!("{scheme}://localhost/1"));
        } else {
            fails(outcome, Invalid, &[&format!("feature `{feature}`")]);
        }
    }
}

#[test]
fn no_password_or_token_shows_even_in_a_malformed_url() {
    for scheme in [
        "tcp://",
        "http://",
        "hdfs://",
        "webhdfs://",
        "s3://",
        "az://",
        "redis://",
        "ftp://",
        "redis:/",
    ] {
        for rest in [
            "user:hunter2@localhost:1/2",
            ":hunter2/?#@localhost:1",
            "user:a@hunter2@localhost:port",
            "localhost:1/2?delegation=hunter2",
            "localhost:1/2?token=a@hunter2",
        ] {
            let shown = format!("{:?}", open(&format!("{scheme}{rest}"), Some("hunter2")));
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    }
}
