//! Mutual TLS, from files that the tests make.

use crate::{assert_says, connect, encrypted, over_tcp, refused, sum};
use allhands::{
    Builder, Error,
    ErrorKind::Setting,
    blocking::Group,
    parameter_server::{
        Declaration, Update,
        blocking::{Server, Worker},
    },
    rendezvous::MemoryStore,
    testing::{Rank, Ranks},
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, date_time_ymd,
};
use std::{fs, path::PathBuf, sync::Arc};
use tempfile::TempDir;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn of_authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn authority(name: &str) -> Authority {
    Authority::self_signed(of_authority(name), KeyPair::generate().unwrap()).unwrap()
}

/// The texts of a certificate, its key and the authority's certificate.
fn issue(by: &Authority, change: impl FnOnce(&mut CertificateParams)) -> [String; 3] {
    let mut params = CertificateParams::new(["some.other.host".into()]).unwrap();
    change(&mut params);
    let key = KeyPair::generate().unwrap();
    [params.signed_by(&key, by).unwrap().pem(), key.serialize_pem(), by.pem()]
}

#[derive(Clone)]
struct Files(Arc<TempDir>);

impl Files {
    fn new(contents: [impl AsRef<[u8]>; 3]) -> Self {
        let files = Self(TempDir::new().unwrap().into());
        files.paths().iter().zip(contents).for_each(|(path, it)| fs::write(path, it).unwrap());
        files
    }

    fn paths(&self) -> [PathBuf; 3] {
        ["cert", "key", "ca"].map(|name| self.0.path().join(name))
    }

    fn builder(&self) -> impl Fn(&Rank) -> Builder + Send + Sync + use<> {
        let files = self.clone();
        move |rank| {
            let [cert, key, ca] = files.paths();
            over_tcp(rank).tls(cert, key, ca)
        }
    }
}

fn alone([cert, key, ca]: [PathBuf; 3]) -> Result<Group, Error> {
    Group::builder(0, 1).interface("lo").tls(cert, key, ca).connect(MemoryStore::new())
}

#[test]
fn ranks_of_two_sites_that_trust_each_other_form_a_group_from_the_environment() {
    let body = |rank: Rank| sum(&mut connect(over_tcp(&rank), &rank).unwrap(), 50_000).unwrap();
    Ranks::new(2).supervise(body, |launcher| {
        let (here, there) = (authority("here"), authority("there"));
        let key = KeyPair::generate().unwrap();
        let branch = Authority::signed_by(of_authority("branch"), key, &there).unwrap();
        let ([cert, key, _], both) = (issue(&here, |_| {}), here.pem() + &there.pem());
        let [far_cert, far_key, issuer] = issue(&branch, |_| {});
        let files =
            [[cert, key, both.clone()], [far_cert + &issuer, far_key, both]].map(Files::new);
        let ranks = [0, 1].map(|rank| {
            for (name, path) in ["CERT", "KEY", "CA"].iter().zip(files[rank].paths()) {
                launcher.env(format!("ALLHANDS_TLS_{name}"), path);
            }
            launcher.start(rank)
        });
        assert_eq!(ranks.map(|mut rank| rank.wait().success()), [true; 2]);
    });
}

#[test]
fn each_end_refuses_a_peer_from_another_authority() {
    let (ours, theirs) = (authority("ours"), authority("theirs"));
    let member = Files::new(issue(&ours, |_| {}));
    let error = refused(member.builder(), Files::new(issue(&theirs, |_| {})).builder());
    assert_says(&error, Setting, &["rank 0: its certificate is from another authority"]);

    for stranger in [theirs, authority("ours")] {
        let [cert, key, ca] = issue(&stranger, |_| {});
        let error = refused(member.builder(), Files::new([cert, key, ca + &ours.pem()]).builder());
        assert_says(&error, Setting, &["it refuses our certificate", "another authority"]);
    }
    let words = ["it has ALLHANDS_TLS_CERT and we have ALLHANDS_ENCRYPT on"];
    assert_says(&refused(member.builder(), encrypted), Setting, &words);
    let with_secret = member.builder();
    let error = refused(move |rank| with_secret(rank).secret("more"), member.builder());
    assert_says(&error, Setting, &["ALLHANDS_SECRET"]);
}

#[test]
fn files_work_as_people_save_them() {
    let texts = issue(&authority("ours"), |_| {});
    let saved: [fn(&str) -> Vec<u8>; 5] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.lines().flat_map(|line| format!("    {line} \n").into_bytes()).collect(),
        |text| format!("Bag Attributes\n    friendlyName: Zoë\n{}", text.trim()).into(),
        |text| text.replace('\n', "\n\n").into(),
    ];
    for save in saved {
        alone(Files::new(texts.each_ref().map(|text| save(text))).paths()).unwrap();
    }
    let [cert, key, ca] = texts.each_ref().map(|text| text.trim());
    let one = format!("{key}{cert}{ca}");
    alone(Files::new([&one, &one, ca]).paths()).unwrap();
}

#[test]
fn a_file_that_will_not_do_is_named_with_the_cause_and_never_quoted() {
    let (ours, theirs) = (authority("ours"), authority("theirs"));
    let [cert, key, ca] = issue(&ours, |_| {});
    let secret_line = key.lines().nth(1).unwrap();
    let with = |at: usize, text: &str| {
        let mut texts = [&cert, &key, &ca].map(String::clone);
        texts[at] = text.into();
        texts
    };
    let client_only = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let cases = [
        (
            issue(&ours, |it| it.not_after = date_time_ymd(2001, 2, 3)),
            "CERT",
            "expired at 2001-02-03",
        ),
        (
            issue(&ours, |it| it.not_before = date_time_ymd(3001, 2, 3)),
            "CERT",
            "not valid until 3001",
        ),
        (issue(&ours, |it| it.extended_key_usages = client_only), "CERT", "serverAuth"),
        (with(2, &theirs.pem()), "CERT", "another authority"),
        (with(0, &ca), "CERT", "an authority's own"),
        (with(0, &key), "CERT", "no \"BEGIN CERTIFICATE\""),
        (with(0, &cert[..200]), "CERT", "cut short"),
        (with(0, &cert.repeat(60)), "CERT", "keep only"),
        (with(1, &cert), "KEY", "no private key"),
        (with(1, &KeyPair::generate().unwrap().serialize_pem()), "KEY", "not the key of"),
        (with(1, &key.replace(" PRIVATE", " ENCRYPTED PRIVATE")), "KEY", "passphrase"),
        (with(1, &key[..100]), "KEY", "cut short"),
        (with(2, ""), "CA", "not PEM"),
    ];
    for (texts, setting, cause) in cases {
        let files = Files::new(texts);
        let (error, setting) =
            (alone(files.paths()).unwrap_err(), format!("ALLHANDS_TLS_{setting} is"));
        assert_says(&error, Setting, &[&setting, files.0.path().to_str().unwrap(), cause]);
        assert!(!format!("{error:?}").contains(secret_line));
    }
    let files = Files::new([&cert, &key, &ca]);
    for (path, cause) in [("/no/such/key", "cannot be read"), (&key, "must be its path")] {
        let [cert, _, ca] = files.paths();
        let builder = Group::builder(0, 1).interface("lo").tls(cert, path, ca);
        let shown = format!("{builder:?}");
        let error = builder.connect(MemoryStore::new()).unwrap_err();
        assert_says(&error, Setting, &["ALLHANDS_TLS_KEY", cause]);
        assert!(!format!("{shown} {error:?}").contains(secret_line));
    }
}

#[test]
fn a_worker_needs_only_a_certificate_for_clients() {
    let (ours, store) = (authority("ours"), MemoryStore::new());
    let client_only = vec![ExtendedKeyUsagePurpose::ClientAuth];
    let files = [issue(&ours, |_| {}), issue(&ours, |it| it.extended_key_usages = client_only)];
    let files = files.map(Files::new);
    let [cert, key, ca] = files[0].paths();
    let server = Server::builder(0, 1).workers(1).interface("lo").tls(cert, key, ca);
    let _server = server.start(store.clone()).unwrap();
    let [cert, key, ca] = files[1].paths();
    let worker = Worker::builder(0).tls(cert, key, ca).open(store).unwrap();
    let (mut table, mut pulled) =
        (worker.dense(&Declaration::new("t", Update::add()), 1).unwrap(), [0.0]);
    table.push_pull(0, &[2.5], 1.0, &mut pulled).unwrap();
    assert_eq!(pulled, [2.5]);
}
