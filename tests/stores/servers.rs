//! Groups formed through the servers that `.ci/services` starts.

use crate::forms_and_recovers;
use crate::support::{
    AZURE, AZURITE_KEY, HDFS, MINIO, REDIS, S3, TCPSTORE, WEBHDFS, azure_variables, in_child_with,
    s3_variables,
};

#[test]
#[ignore = "needs .ci/services/hdfs"]
fn hdfs_forms_a_group_even_after_a_kill() {
    forms_and_recovers(|_| (format!("{HDFS}/native"), ()));
}

#[test]
#[ignore = "needs .ci/services/hdfs"]
fn webhdfs_forms_a_group_even_after_a_kill() {
    forms_and_recovers(|_| (format!("{WEBHDFS}/web"), ()));
}

#[test]
#[ignore = "needs .ci/services/minio"]
fn s3_forms_a_group_even_after_a_kill() {
    if in_child_with(&s3_variables(MINIO, "test-password")) {
        forms_and_recovers(|_| (S3.to_owned(), ()));
    }
}

#[test]
#[ignore = "needs .ci/services/azurite"]
fn azure_forms_a_group_even_after_a_kill() {
    if in_child_with(&azure_variables(AZURITE_KEY)) {
        forms_and_recovers(|_| (AZURE.to_owned(), ()));
    }
}

#[test]
#[ignore = "needs .ci/services/redis"]
fn redis_forms_a_group_even_after_a_kill() {
    forms_and_recovers(|_| (REDIS.to_owned(), ()));
}

#[test]
#[ignore = "needs .ci/services/tcpstore"]
fn tcpstore_forms_a_group_even_after_a_kill() {
    forms_and_recovers(|_| (TCPSTORE.to_owned(), ()));
}
