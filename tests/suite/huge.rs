//! Tests that take gigabytes or minutes: `cargo test --release -- --ignored`.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::time::Instant;

use microscale::Format;
use microscale::half::bf16;
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "writes 2.3 GB"]
fn a_tensor_of_more_than_2_to_the_32_elements_is_right_to_its_last_block() {
    let scene = Scene::model(llama_config(), &[]);
    let rows = (1_u64 << 20) + 1;
    let width = 4096;
    let header = json!({UP: {"dtype": "BF16", "shape": [rows, width], "data_offsets": [0, 2 * rows * width]}});
    let mut file = File::create(scene.source.join("model.safetensors")).unwrap();
    file.write_all(&with_header(&header.to_string(), &[])).unwrap();
    file.seek(SeekFrom::Current((2 * rows * width - 4) as i64)).unwrap();
    file.write_all(bytemuck::bytes_of(&[12.0, -3.0].map(bf16::from_f32))).unwrap();

    scene.quantize(Format::MXFP4).unwrap();
    let last = scene.output().tensor_at(UP, rows as usize - 1).unwrap().dequantize::<f32>();
    assert_eq!(last.as_slice().unwrap()[4093..], [0.0, 12.0, -3.0]);
}

#[test]
#[ignore = "runs the binary 100 times"]
fn runs_killed_at_random_moments_leave_no_output_or_a_whole_one() {
    let scene =
        Scene::model(llama_config(), &[dense(UP, &[4096, 2048]), dense("norm.weight", &[64])]);
    let start = || {
        let options = ["quantize", "--quiet", "--force", "--max-shard-size", "1MB"];
        microscale().args(options).args([&scene.source, &scene.out]).spawn().unwrap()
    };
    let source = contents(&scene.source);
    let clock = Instant::now();
    assert!(start().wait().unwrap().success());
    let duration = clock.elapsed();
    let whole = contents(&scene.out);
    for (round, moment) in random(&[100], 1).into_iter().enumerate() {
        if round % 2 == 0 {
            _ = std::fs::remove_dir_all(&scene.out);
        }
        let mut child = start();
        std::thread::sleep(duration.mul_f32(1.2 * moment.abs()));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(
            contents(&scene.source) == source
                && (!scene.out.exists() || contents(&scene.out) == whole)
        );
    }
    assert!(start().wait().unwrap().success());
    assert_eq!(scene.neighbours(), ["out"]);
}

#[test]
#[ignore = "runs the binary 100 times"]
fn runs_killed_at_random_moments_resume_to_the_same_bytes() {
    let tensors: Vec<_> = (0..64).map(|n| dense(&format!("{n}.weight"), &[512, 1024])).collect();
    let large = Scene::model(llama_config(), &tensors);
    let small = Scene::copy_of(LLAMA);
    for (scene, options) in [(large, "--format=nvfp4"), (small, "--calibrate=fixtures/text.txt")] {
        let start = || {
            let options = ["quantize", "--quiet", "--resume", "--max-shard-size=5MB", options];
            microscale().args(options).args([&scene.source, &scene.out]).spawn().unwrap()
        };
        let clock = Instant::now();
        assert!(start().wait().unwrap().success());
        let duration = clock.elapsed();
        let whole = contents(&scene.out);
        for moment in random(&[50], 2) {
            if scene.out.exists() {
                assert!(contents(&scene.out) == whole);
                std::fs::remove_dir_all(&scene.out).unwrap();
            }
            let mut child = start();
            std::thread::sleep(duration.mul_f32(moment.abs()));
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        assert!(scene.out.exists() || start().wait().unwrap().success());
        assert!(contents(&scene.out) == whole);
    }
}

#[test]
#[ignore = "writes headers of 150 MB"]
fn a_header_that_would_pass_its_limit_is_spread_over_shards() {
    let name = |number| format!("{number}.{}.weight", "x".repeat(1000));
    let tensors: Vec<_> = (0..70_000).map(|number| dense(&name(number), &[1, 32])).collect();
    let scene = Scene::model(llama_config(), &tensors);
    scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(names_of(&scene.output()), names_of(&scene.open().unwrap()));
}
