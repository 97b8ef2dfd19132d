//! `allhands bench`.

use crate::harness::{Scratch, expect};
use serde_json::Value;

fn results(args: &str) -> Vec<Value> {
    let output = expect(0, &mut Scratch::new().allhands(&format!("bench --time 0 --json {args}")));
    let results = output.json()["results"].as_array().unwrap().clone();
    assert!(results.iter().all(|row| row["wrong"] == 0), "{results:?}");
    results
}

#[test]
fn the_table_has_a_row_for_each_size_on_two_ranks() {
    let output = expect(0, &mut Scratch::new().allhands("bench -b 1k -e 4KiB -f 2 --time 1ms"));
    assert!(output.stdout.starts_with("# allreduce, f32 sum, 2 ranks\n"), "{}", output.stdout);
    let rows = output.stdout.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().take(2).collect()).collect();
    assert_eq!(rows, [["1024", "256"], ["2048", "512"], ["4096", "1024"]]);
}

#[test]
fn every_collective_gives_right_results_on_both_transports() {
    for transport in ["tcp", "auto"] {
        let rows = results(&format!("--all -n 3 --sizes 0,8,100K --transport {transport}"));
        assert_eq!(rows.len(), 16 * 3 + 1);
        let method = rows[1]["method"].as_str().unwrap().to_lowercase();
        assert_eq!(method.contains("tcp"), transport == "tcp", "{method}");
    }
}

#[test]
fn types_and_operations_give_right_results() {
    for choice in [
        "-d bf16 -o sum --reproducible",
        "-d F16 -o mean",
        "-d f64 -o product",
        "-d i8 -o sum",
        "-d u16 -o xor",
        "-d i64 -o min",
    ] {
        assert_eq!(results(&format!("allreduce,reduce_scatter -n 3 --sizes 4K {choice}")).len(), 2);
    }
}

#[test]
fn bandwidths_are_those_of_nccl_tests() {
    let rows = results("allreduce allgather broadcast -n 4 --sizes 4K");
    for (row, factor) in rows.iter().zip([1.5, 0.75, 1.0]) {
        let [time, algorithm, bus] =
            ["time_us", "algbw_gb_s", "busbw_gb_s"].map(|name| row[name].as_f64().unwrap());
        assert!((algorithm * time - 4.096).abs() < 1e-9, "{row}");
        assert!((bus / algorithm - factor).abs() < 1e-9, "{row}");
    }
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    for (args, status, cause) in [
        ("allsorts", 2, "allgather"),
        ("-b lots", 2, "64K"),
        ("-b 2M -e 1M", 1, "--max-bytes"),
        ("-f 1", 2, "--factor"),
        ("-d f32 -o xor", 1, "f32"),
        ("ping-pong -n 1", 1, "two ranks"),
    ] {
        expect(status, &mut Scratch::new().allhands(&format!("bench {args}"))).assert_says(cause);
    }
    expect(1, &mut Scratch::new().run("-n 2", "bench -n 3")).assert_says("the launcher started 2");
}
