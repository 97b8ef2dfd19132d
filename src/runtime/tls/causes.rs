//! What rustls objects to, in words that say what to change.

use allhands_transports::tls::Refused;
use rustls::{AlertDescription as Alert, CertificateError as Flaw, Error, pki_types::UnixTime};
use std::{
    io,
    time::{Duration, UNIX_EPOCH},
};

/// Why a handshake has failed, if it was TLS that ended it. "It" is the peer.
pub(crate) fn refusal(error: &io::Error) -> Option<String> {
    let refused = error.get_ref()?.downcast_ref::<Refused>()?;
    let ours = |why| format!("it refuses our certificate (ALLHANDS_TLS_CERT), which {why}");
    Some(match &refused.0 {
        Error::InvalidCertificate(flaw) => format!("its certificate {}", describe(flaw)),
        Error::AlertReceived(Alert::UnknownCA) => {
            ours("is from another authority than those in its ALLHANDS_TLS_CA")
        }
        Error::AlertReceived(Alert::CertificateExpired) => {
            ours("by its clock has expired or is not valid yet")
        }
        Error::AlertReceived(Alert::DecryptError) => ours(
            "is from another authority than the one of that name in its ALLHANDS_TLS_CA, unless \
             the handshake was altered on the way",
        ),
        Error::AlertReceived(
            Alert::BadCertificate | Alert::UnsupportedCertificate | Alert::CertificateUnknown,
        ) => ours("it cannot use"),
        _ => refused.to_string(),
    })
}

/// Goes on from "the certificate".
pub(super) fn describe(flaw: &Flaw) -> String {
    let date = |time: &UnixTime| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.as_secs()))
    };
    match flaw {
        Flaw::ExpiredContext { not_after, .. } => format!("expired at {}", date(not_after)),
        Flaw::NotValidYetContext { not_before, time } => {
            format!("is not valid until {}, and this host's clock says {}", date(not_before), date(time))
        }
        // The second is from one that only has the same name.
        Flaw::UnknownIssuer | Flaw::BadSignature => {
            "is from another authority than those in ALLHANDS_TLS_CA, or comes without its \
             intermediate certificates"
                .into()
        }
        Flaw::InvalidPurpose | Flaw::InvalidPurposeContext { .. } => {
            "needs both serverAuth and clientAuth in its extended key usage, since ranks dial each \
             other"
                .into()
        }
        Flaw::BadEncoding => "is damaged".into(),
        Flaw::Other(other) => match other.0.downcast_ref() {
            Some(webpki::Error::CaUsedAsEndEntity) => {
                "is an authority's own (CA:TRUE); use one that the authority has issued".into()
            }
            Some(webpki::Error::UnsupportedCertVersion) => {
                "is of X.509 version 1; issue it with an extension, such as basicConstraints=CA:FALSE"
                    .into()
            }
            _ => format!("cannot be used: {other}"),
        },
        flaw => format!("cannot be used: {flaw}"),
    }
}
