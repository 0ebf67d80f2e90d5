//! Damaged and hostile sources: each gets an error that names the cause, and leaves no output.

use std::fs;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use microscale::half::{bf16, f16};
use microscale::{Checkpoint, DenseType, Format, Plan};
use serde_json::json;

use crate::support::*;

const SHARD: &str = "model-00002-of-00003.safetensors";

fn three_shards() -> Scene {
    Scene::sharded(
        llama_config(),
        &["a.weight", "b.weight", "c.weight"].map(|name| dense(name, &[4, 64])),
    )
}

#[track_caller]
fn assert_refused(scene: &Scene, words: &[&str]) {
    assert_fails(scene.quantize(Format::MXFP4), words);
    assert!(scene.neighbours().is_empty());
}

#[test]
fn an_index_must_match_its_shards() {
    let scene = three_shards();
    scene.write(SHARD, file_of(&[dense("other", &[2])]));
    assert_refused(&scene, &[SHARD, "b.weight"]);
    fs::remove_file(scene.source.join(SHARD)).unwrap();
    assert_refused(&scene, &[SHARD, "missing"]);
    fs::remove_file(scene.source.join("model.safetensors.index.json")).unwrap();
    assert_refused(&scene, &[SHARD]);
    scene.write(
        "model.safetensors.index.json",
        json!({"weight_map": {"a": "../x.safetensors"}}).to_string(),
    );
    assert_refused(&scene, &["outside the folder"]);
}

#[test]
fn a_truncated_shard_gives_both_sizes() {
    let scene = three_shards();
    let bytes = fs::read(scene.source.join(SHARD)).unwrap();
    scene.write(SHARD, &bytes[..bytes.len() - 100]);
    assert_refused(&scene, &[SHARD, &bytes.len().to_string(), &(bytes.len() - 100).to_string()]);
}

#[test]
fn what_stands_in_for_weights_is_recognized() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
    for (text, cause) in
        [(pointer, "git lfs pull"), ("<!DOCTYPE html><html>", "HTML page"), ("", "is empty")]
    {
        let scene = three_shards();
        scene.write(SHARD, text);
        assert_refused(&scene, &[SHARD, cause]);
    }
    let scene = Scene::empty();
    scene.write("pytorch_model.bin", pointer);
    assert_refused(&scene, &["pytorch_model.bin", "git lfs pull"]);
}

#[test]
fn impossible_headers_are_refused() {
    let entry = |shape: &str, offsets| {
        format!(r#""t": {{"dtype": "U8", "shape": [{shape}], "data_offsets": {offsets}}}"#)
    };
    let header = |entries: String| with_header(&format!("{{{entries}}}"), &[0; 2]);
    let gguf = |tensors: u64| {
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &[0; 8], &[0xFF; 8]].concat()
    };
    let cases = [
        ("a.safetensors", [0xFF; 16].to_vec(), "limit"),
        ("a.safetensors", header(entry("4294967296, 4294967296", "[0, 2]")), "too large"),
        ("a.safetensors", header(entry(&["1"; 17].join(","), "[0, 1]")), "16 axes"),
        ("a.safetensors", header(entry("3", "[0, 2]")), "offsets"),
        (
            "a.safetensors",
            header([entry("1", "[0, 1]"), entry("1", "[1, 2]")].join(",")),
            "duplicate",
        ),
        ("a.gguf", gguf(u64::MAX), "limit"),
        ("a.gguf", gguf(1), "truncated or malformed"),
    ];
    for (name, bytes, cause) in cases {
        let scene = Scene::empty();
        scene.write(name, bytes);
        assert_refused(&scene, &[name, cause]);
    }
}

#[test]
fn scales_must_fit_their_elements() {
    let parts = [
        raw("p.weight_packed", "U8", &[2, 32], [0; 64]),
        raw("p.weight_scale", "U8", &[2, 3], [0; 6]),
    ];
    assert_refused(&Scene::model(llama_config(), &parts), &["p.weight", "[2, 3]", "[2, 32]"]);
}

#[test]
fn a_weight_that_is_or_would_become_non_finite_is_named_with_its_place() {
    let cases = [
        ("BF16", bf16::NAN.to_le_bytes(), "NaN"),
        ("F16", f16::INFINITY.to_le_bytes(), "inf"),
        ("F16", f16::MAX.to_le_bytes(), "range of f16"),
    ];
    for (dtype, value, cause) in cases {
        let mut weight = raw(UP, dtype, &[4, 64], [0; 512]);
        weight.bytes[2 * (2 * 64 + 35)..][..2].copy_from_slice(&value);
        assert_refused(
            &Scene::model(llama_config(), &[weight]),
            &["model.safetensors", UP, "[2, 35]", cause],
        );
    }
}

#[test]
fn nan_scales_and_values_beyond_the_output_type_are_errors() {
    let scene_with = |scale| {
        let parts = [
            raw("p.weight_packed", "U8", &[1, 32], [0x77; 32]),
            raw("p.weight_scale", "U8", &[1, 2], [127, scale]),
        ];
        Scene::model(llama_config(), &parts)
    };
    for (scale, cause) in [(0xFF, "NaN scales"), (0x90, "range of f16")] {
        let scene = scene_with(scale);
        let source = scene.open().unwrap();
        assert_fails(
            Plan::dequantize(&source, &scene.out, Some(DenseType::F16)).unwrap().run(),
            &["p.weight", cause],
        );

        assert!(scene.neighbours().is_empty());
    }
}

#[test]
fn a_source_that_shrinks_midway_leaves_no_output() {
    let scene = three_shards();
    let source = scene.open().unwrap();
    let plan = Plan::quantize(&source, &scene.out, Format::MXFP4).unwrap();
    fs::File::options().write(true).open(scene.source.join(SHARD)).unwrap().set_len(200).unwrap();
    assert_fails(plan.run(), &[SHARD, "shrank"]);
    assert!(scene.neighbours().is_empty());
}

#[test]
fn a_source_that_changes_in_any_way_is_an_error() {
    let changes: [fn(&Path); 3] = [
        |path| {
            let modified = path.metadata().unwrap().modified().unwrap();
            let mut file = fs::File::options().write(true).open(path).unwrap();
            file.seek(SeekFrom::End(-1)).and_then(|_| file.write_all(b" ")).unwrap();
            file.set_modified(if cfg!(unix) { modified } else { SystemTime::now() }).unwrap();
        },
        |path| {
            let copy = path.with_extension("new");
            fs::copy(path, &copy).and_then(|_| fs::rename(&copy, path)).unwrap();
        },
        |path| fs::remove_file(path).unwrap(),
    ];
    for name in [SHARD, "config.json", "model.safetensors.index.json"] {
        for change in changes {
            let scene = three_shards();
            let source = scene.open().unwrap();
            let plan = Plan::quantize(&source, &scene.out, Format::MXFP4).unwrap();
            // The clock of a file system ticks slowly.
            std::thread::sleep(Duration::from_millis(20));
            change(&scene.source.join(name));
            assert_fails(plan.run(), &[name, "changed"]);
            assert_fails(microscale::compare(&source, &source), &[name, "changed"]);
            assert!(scene.neighbours().is_empty());
        }
    }
}

#[test]
fn a_config_that_cannot_be_read_is_named() {
    let scene = three_shards();
    scene.write("config.json", [0xFF, 0xFE, b'{', 0, b'}', 0]);
    assert_refused(&scene, &["config.json", "UTF-8"]);
    scene.write("config.json", "{\"a\": 1,");
    assert_refused(&scene, &["config.json", "line 1"]);
}

#[test]
fn what_could_not_be_read_again_is_not_written() {
    let name = |number| format!("kept.{number}.{}.weight", "x".repeat(9000));
    let tensors: Vec<_> = (0..2000).map(|number| dense(&name(number), &[1, 1])).collect();
    let scene = Scene::model(llama_config(), &[&tensors[..], &[dense(UP, &[1, 32])]].concat());
    assert_refused(&scene, &["config.json", "limit"]);
}

#[test]
fn a_mistyped_name_gets_suggestions() {
    assert_fails(
        Checkpoint::open(LLAMA).unwrap().array("model.norm.wieght"),
        &["model.norm.weight"],
    );
    #[cfg(feature = "hub")]
    assert_fails(microscale::hub::resolve("./no/such/model"), &["./no/such/model", "no such file"]);
}
