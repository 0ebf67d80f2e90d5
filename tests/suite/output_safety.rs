//! Output appears whole or not at all, and never at the cost of something else.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use microscale::{ErrorKind, Format, IfExists, Plan, Target};

use crate::support::*;

fn forced(path: impl AsRef<Path>) -> Target {
    Target::new(path).if_exists(IfExists::Replace)
}

#[test]
fn existing_output_is_replaced_only_on_request_and_leaves_no_stale_file() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize_to(Target::new(&scene.out).max_shard_size(20_000), Format::MXFP4).unwrap();
    assert_fails(scene.quantize(Format::MXFP4), &["already exists", "--force"]);
    scene.quantize_to(forced(&scene.out), Format::MXFP4).unwrap();
    assert!(contents(&scene.out).keys().eq(contents(&scene.source).keys()));
    assert_eq!(scene.neighbours(), ["out"]);
}

#[test]
fn a_folder_that_is_not_a_checkpoint_is_never_replaced() {
    let (scene, other) = (Scene::copy_of(LLAMA), Scene::empty());
    for name in ["thesis.tex", "config.json", "models/a/model.safetensors"] {
        other.write(name, "mine");
        assert_fails(scene.quantize_to(forced(&other.source), Format::MXFP4), &["never replaced"]);
    }
    other.write("model.safetensors", "trained");
    other.write("checkpoint-500/optimizer.pt", "mine");
    assert_fails(scene.quantize_to(forced(&other.source), Format::MXFP4), &["never replaced"]);
    assert_eq!(contents(&other.source).len(), 5);
}

#[test]
fn output_that_overlaps_the_source_is_refused_even_when_forced() {
    let scene = Scene::copy_of(LLAMA);
    let mut overlapping = vec![
        scene.source.clone(),
        scene.root.path().into(),
        scene.source.join("model.safetensors"),
    ];
    overlapping.extend([scene.source.join("inner"), scene.source.join("../the sourcé/.")]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&scene.source, &scene.out).unwrap();
        overlapping.push(scene.out.clone());
    }
    for out in overlapping {
        assert_fails(
            scene.quantize_to(forced(out), Format::MXFP4),
            &["the source", "write elsewhere"],
        );
    }
    assert_eq!(contents(&scene.source), contents(LLAMA.as_ref()));
}

#[test]
fn cancelling_at_any_point_keeps_the_old_output_and_leaves_no_litter() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize(Format::MXFP8_E4M3).unwrap();
    let (old, source) = (contents(&scene.out), scene.open().unwrap());
    for allowed in 0.. {
        let mut calls = 0..allowed;
        let observer =
            |_| calls.next().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(()));
        let result =
            Plan::quantize(&source, forced(&scene.out), Format::MXFP4).unwrap().run_with(observer);
        assert_eq!(scene.neighbours(), ["out"]);
        let Err(error) = result else { return assert!(allowed > 20) };
        assert!(error.kind() == ErrorKind::Cancelled && contents(&scene.out) == old);
    }
}

#[test]
fn a_rerun_clears_what_a_killed_run_left() {
    let scene = Scene::copy_of(LLAMA);
    fs::create_dir_all(scene.path(".out.microscale-partial/new")).unwrap();
    fs::write(scene.path(".out.microscale-partial/new/model.safetensors"), "half").unwrap();
    scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(scene.neighbours(), ["out"]);
}

#[test]
fn an_unwritable_place_is_named() {
    let scene = Scene::copy_of(LLAMA);
    fs::write(scene.path("file"), "").unwrap();
    assert_fails(scene.quantize_to(scene.path("file/out"), Format::MXFP4), &["file/out"]);
    assert_eq!(scene.neighbours(), ["file"]);
}

/// A limit on the size of files fails writes as a full disk does.
#[cfg(unix)]
#[test]
fn a_failing_write_leaves_nothing() {
    let scene = Scene::copy_of(LLAMA);
    let mut limited = in_shell("trap '' XFSZ; ulimit -f 8", "quantize");
    let (status, text) = run(limited.args([&scene.source, &scene.out]));
    assert!(status == 1 && scene.neighbours().is_empty(), "{text}");
}
