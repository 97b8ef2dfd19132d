//! Without the `tls` feature, a job that asks for encryption is refused.

use crate::{
    Error, ErrorKind, Result,
    types::settings::{Protection, Settings},
};
use allhands_transports::tls::Session;
use std::io;

pub(crate) enum Tls {}

impl Tls {
    pub fn new(settings: &Settings, _listens: bool) -> Result<Option<Self>> {
        let setting = match settings.protection()? {
            Protection::Plain => return Ok(None),
            Protection::Ephemeral => "ALLHANDS_ENCRYPT",
            Protection::Certified => "ALLHANDS_TLS_CERT",
        };
        let text = format!("{setting} is set, but allhands was built without its `tls` feature");
        Err(Error::new(ErrorKind::Setting, text))
    }

    pub fn dialler(&self) -> io::Result<Session> {
        match *self {}
    }

    pub fn listener(&self) -> io::Result<Session> {
        match *self {}
    }
}

pub(crate) fn refusal(_: &io::Error) -> Option<String> {
    None
}
