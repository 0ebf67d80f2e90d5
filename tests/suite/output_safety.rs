//! Output appears whole or not at all, and never at the cost of something else.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, SystemTime};

use microscale::{ErrorKind, Format, IfExists, Plan, Target};

use crate::support::*;

fn forced(path: impl AsRef<Path>) -> Target {
    Target::new(path).if_exists(IfExists::Replace)
}

#[test]
fn existing_output_is_replaced_only_on_request_and_leaves_no_stale_file() {
    let scene = Scene::copy_of(LLAMA);
    scene.quantize_to(Target::new(&scene.out).max_shard_size(20_000), Format::MXFP4).unwrap();
    assert_fails(scene.quantize(Format::MXFP4), &["already exists", "IfExists::Replace"]);
    scene.quantize_to(forced(&scene.out), Format::MXFP4).unwrap();
    assert!(without_card(&scene.out).keys().eq(contents(&scene.source).keys()));
    assert_eq!(scene.neighbours(), ["out"]);
}

#[test]
fn a_folder_that_is_not_a_checkpoint_is_never_replaced() {
    let scene = Scene::copy_of(LLAMA);
    let other = Scene::empty();
    for name in ["thesis.tex", "config.json", "models/a/model.safetensors"] {
        other.write(name, "mine");
        assert_fails(scene.quantize_to(forced(&other.source), Format::MXFP4), &["never replaced"]);
    }
    other.write("model.safetensors", "trained");
    other.write("checkpoint-500/optimizer.pt", "mine");
    assert_fails(scene.quantize_to(forced(&other.source), Format::MXFP4), &["never replaced"]);
    assert_eq!(contents(&other.source).len(), 5);
}

/// A scene whose source is an earlier output, and one to replace it from.
fn earlier_output() -> (Scene, Scene) {
    let old = Scene::empty();
    let new = Scene::copy_of(LLAMA);
    new.write("README.md", "first");
    new.write("docs/LICENSE", "first");
    new.write("vocab.txt", "first");
    new.write("chat_template.jinja", "first");
    new.quantize_to(Target::new(&old.source).max_shard_size(20_000), Format::NVFP4).unwrap();
    new.write("README.md", "second");
    fs::remove_file(new.source.join("vocab.txt")).unwrap();
    (old, new)
}

/// Writes a file that is newer than the weights, however slowly the clock ticks.
fn add_later(scene: &Scene, name: &str) {
    scene.write(name, "mine");
    let file = fs::File::options().write(true).open(scene.source.join(name)).unwrap();
    file.set_modified(SystemTime::now() + Duration::from_secs(60)).unwrap();
}

#[test]
fn replacing_a_checkpoint_leaves_other_files_where_they_are() {
    let (old, new) = earlier_output();
    let mine =
        ["params.json", "docs/mine.md", "a/b/config.json", "a/b/model.safetensors", "x/.git/HEAD"];
    mine.iter().for_each(|name| add_later(&old, name));
    new.quantize_to(forced(&old.source), Format::MXFP4).unwrap();
    new.quantize(Format::MXFP4).unwrap();
    let mut expected = contents(&new.out);
    expected.extend(mine.map(|name| (name.into(), "mine".into())));
    assert!(contents(&old.source) == expected && old.neighbours().is_empty());
}

#[test]
fn what_a_replacement_would_spoil_is_refused() {
    for name in [
        "README.md",
        "docs/LICENSE",
        "chat_template.jinja",
        "config.json",
        "lora.safetensors",
        ".git/HEAD",
    ] {
        let (old, new) = earlier_output();
        add_later(&old, name);
        let before = contents(&old.source);
        let top = name.split('/').next().unwrap();
        assert_fails(new.quantize_to(forced(&old.source), Format::MXFP4), &["never replaced", top]);
        assert!(contents(&old.source) == before && old.neighbours().is_empty());
    }
}

#[test]
fn a_replacement_that_was_killed_halfway_is_undone_or_finished() {
    for (stage, kept) in [("new", "old"), ("ready", "ready")] {
        let scene = Scene::copy_of(LLAMA);
        let hidden = scene.path(".out.microscale-partial");
        for folder in [&scene.out, &hidden.join("old"), &hidden.join(stage)] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::write(scene.out.join("notes.md"), "mine").unwrap();
        for folder in ["old", stage] {
            fs::write(hidden.join(folder).join("model.safetensors"), folder).unwrap();
        }
        assert_fails(scene.quantize(Format::MXFP4), &["already exists"]);
        assert!(contents(&scene.out).into_values().eq([kept.as_bytes(), b"mine"]));
        assert_eq!(scene.neighbours(), ["out"]);
    }
}

#[cfg(all(unix, feature = "cli"))]
#[test]
fn links_never_lead_to_overwriting_something_else() {
    use std::os::unix::fs::symlink;

    let (old, new) = earlier_output();
    let precious = Scene::copy_of(LLAMA);
    precious.write("docs/LICENSE", "mine");
    let before = contents(&precious.source);
    fs::remove_dir_all(old.source.join("docs")).unwrap();
    symlink(precious.source.join("docs"), old.source.join("docs")).unwrap();
    assert_fails(new.quantize_to(forced(&old.source), Format::MXFP4), &["docs", "in the way"]);
    symlink(precious.source.join("docs/LICENSE"), new.path("a.gguf")).unwrap();
    assert_fails(new.quantize_to(forced(new.path("a.gguf")), Format::MXFP4), &["never replaced"]);

    let weights = precious.source.join("model.safetensors");
    symlink(&weights, new.path("soft.html")).unwrap();
    fs::hard_link(&weights, new.path("hard.html")).unwrap();
    for (page, status) in [("soft.html", 1), ("hard.html", 0)] {
        let arguments = ["compare", LLAMA, LLAMA, "--force", "--html"];
        assert_eq!(run(microscale().args(arguments).arg(new.path(page))).0, status);
    }
    assert!(contents(&precious.source) == before);
}

#[cfg(all(unix, feature = "cli"))]
#[test]
fn an_output_is_as_private_as_its_source() {
    use std::os::unix::fs::PermissionsExt;

    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    for (restricted, given, expected) in [
        ("", 0o700, [0o700, 0o600, 0o600, 0o600]),
        ("model.safetensors", 0o640, [0o750, 0o640, 0o640, 0o640]),
        ("tokenizer.json", 0o600, [0o755, 0o644, 0o600, 0o644]),
    ] {
        let scene = Scene::copy_of(LLAMA);
        let gguf = "a.gguf";
        let opened = format!("umask 022; chmod -R a+rX .; chmod {given:o} ./{restricted}");
        for out in [&scene.out, &scene.path(gguf)] {
            let mut command = in_shell(&opened, "quantize .");
            assert_eq!(run(command.arg(out).current_dir(&scene.source)).0, 0);
        }
        let written = ["out", "out/model.safetensors", "out/tokenizer.json", gguf];
        assert_eq!(written.map(|name| mode(&scene.path(name))), expected, "{restricted}");
    }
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
    let old = contents(&scene.out);
    let source = scene.open().unwrap();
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
#[cfg(all(unix, feature = "cli"))]
#[test]
fn a_failing_write_leaves_nothing() {
    let scene = Scene::copy_of(LLAMA);
    let mut limited = in_shell("trap '' XFSZ; ulimit -f 8", "quantize");
    let (status, text) = run(limited.args([&scene.source, &scene.out]));
    assert!(status == 1 && scene.neighbours().is_empty(), "{text}");
}

#[test]
fn a_split_gguf_has_the_tensors_of_a_whole_one_and_replaces_all_its_old_parts() {
    let scene = Scene::copy_of(LLAMA);
    let path = scene.out.join("m.gguf");
    scene.quantize_to(&path, Format::MXFP4).unwrap();
    let arrays = |path: &Path| {
        let gguf = microscale::Checkpoint::open(path).unwrap();
        names_of(&gguf)
            .into_iter()
            .map(|name| (gguf.array(&name).unwrap(), name))
            .collect::<Vec<_>>()
    };
    let whole = arrays(&path);
    fs::write(scene.out.join("other-00001-of-00002.gguf"), "mine").unwrap();

    for size in [5_000, 30_000] {
        let refused = scene.quantize_to(Target::new(&path).max_shard_size(size), Format::MXFP4);
        assert_fails(refused, &["already exists"]);
        let report = scene.quantize_to(forced(&path).max_shard_size(size), Format::MXFP4).unwrap();
        let count = contents(&scene.out).len() - 1;
        assert!(count > 1 && report.output.ends_with(&format!("m-00001-of-{count:05}.gguf")));
        assert!(
            report.next_command.contains(&report.output) && arrays(report.output.as_ref()) == whole
        );
    }
    let one_file = Target::new(scene.path("m.safetensors")).max_shard_size(5_000);
    assert_fails(scene.quantize_to(one_file, Format::MXFP4), &["no shards"]);
}
