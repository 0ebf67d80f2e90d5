//! Runs that are stopped: by a signal, or by their observer, and resumed or not.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use microscale::model::{Calibration, Text};
use microscale::{ErrorKind, Format, Plan, Progress, Recipe, Report, Result, Target};
use serde_json::json;

use crate::support::*;

const HIDDEN: &str = ".out.microscale-partial";

/// Is cancelled once `is_enough` says so.
fn resume(
    scene: &Scene,
    out: &Path,
    recipe: &Recipe,
    mut is_enough: impl FnMut(Progress) -> bool + Send,
) -> Result<Report> {
    let target = Target::new(out).resumable().max_shard_size(20_000);
    Plan::quantize(&scene.open()?, target, recipe.clone())?.run_with(|progress| {
        if is_enough(progress) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
}

fn interrupt_halfway(scene: &Scene, recipe: &Recipe) {
    let stopped = resume(scene, &scene.out, recipe, |progress| 2 * progress.done > progress.total);
    assert_fails(stopped, &["cancelled", HIDDEN]);
    assert_eq!(scene.neighbours(), [HIDDEN]);
}

fn unbroken(scene: &Scene, recipe: &Recipe, name: &str) -> Report {
    let target = Target::new(scene.path("unbroken").join(name)).max_shard_size(20_000);
    scene.quantize_to(target, recipe.clone()).unwrap()
}

#[test]
fn a_run_that_never_gets_far_still_ends_in_the_bytes_and_errors_of_an_unbroken_one() {
    let text = Text::new(include_str!("../../fixtures/text.txt"));
    let on_text = Recipe::new(Format::NVFP4).calibration(Calibration::on(text).windows(1));
    let cases = [
        ("a", Format::MXFP4.into(), 12),
        ("b.gguf", Format::NVFP4.into(), 12),
        ("c", on_text, 700),
    ];
    for (name, recipe, calls) in cases {
        let scene = Scene::copy_of(LLAMA);
        let out = scene.out.join(name);
        let mut attempts = (1..100).map(|attempt| {
            let mut left = 0..calls;
            (attempt, resume(&scene, &out, &recipe, |_| left.next().is_none()))
        });
        let is_over = |(_, result): &(_, Result<Report>)| {
            !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled)
        };
        let (attempt, report) = attempts.find(is_over).expect("each attempt gets further");
        let report = report.unwrap();
        let expected = unbroken(&scene, &recipe, name);
        assert!(attempt > 1 && contents(&scene.out) == contents(&scene.path("unbroken")), "{name}");
        assert_eq!(
            (json!(report.tensors), report.error),
            (json!(expected.tensors), expected.error)
        );
        assert_eq!(report.warnings, expected.warnings);
    }
}

#[test]
fn kept_work_is_neither_mixed_with_another_runs_nor_deleted() {
    let changes: [fn(&Scene) -> Recipe; 4] = [
        |_| Recipe::new(Format::MXFP4).scale_rule(microscale::ScaleRule::Floor),
        |scene| {
            let mut tensors = raws_of(&scene.source);
            tensors.iter_mut().for_each(|tensor| tensor.bytes[1] ^= 0x80);
            scene.write("model.safetensors", file_of(&tensors));
            Format::MXFP4.into()
        },
        |scene| {
            scene.edit_config("rope_theta", json!(5));
            Format::MXFP4.into()
        },
        |_| Recipe::new(Format::MXFP4).activations(microscale::Activations::Dynamic),
    ];
    for change in changes {
        let scene = Scene::copy_of(LLAMA);
        interrupt_halfway(&scene, &Format::MXFP4.into());
        let kept = contents(&scene.path(HIDDEN));
        let recipe = change(&scene);
        assert_fails(resume(&scene, &scene.out, &recipe, |_| false), &[HIDDEN, "other options"]);
        assert_fails(scene.quantize(recipe.clone()), &[HIDDEN, "Target::resumable"]);
        assert!(contents(&scene.path(HIDDEN)) == kept);

        fs::remove_dir_all(scene.path(HIDDEN)).unwrap();
        resume(&scene, &scene.out, &recipe, |_| false).unwrap();
    }
}

#[test]
fn damaged_work_is_done_again() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = Format::MXFP4.into();
    interrupt_halfway(&scene, &recipe);
    let shard = fs::read_dir(scene.path(HIDDEN).join("new")).unwrap().next().unwrap();
    fs::write(shard.unwrap().path(), "cut").unwrap();
    resume(&scene, &scene.out, &recipe, |_| false).unwrap();
    unbroken(&scene, &recipe, "");
    assert!(contents(&scene.out) == contents(&scene.path("unbroken")));
}

#[test]
fn a_resumed_run_may_have_saved_its_recipe_already() {
    let scene = Scene::copy_of(LLAMA);
    let quantize = |options: &[&str]| {
        let mut command = microscale();
        command.arg("quantize").args([&scene.source, &scene.out]).args(options);
        run(command.arg("--save-recipe").arg(scene.path("recipe.json"))).0
    };
    assert_eq!(quantize(&["--dry-run"]), 0);
    assert_eq!(quantize(&["--resume", "--format", "mxfp4"]), 1);
    assert_eq!(quantize(&["--resume"]), 0);
}

#[test]
fn a_torn_record_is_passed_over() {
    let scene = Scene::copy_of(LLAMA);
    let recipe = Format::MXFP4.into();
    interrupt_halfway(&scene, &recipe);
    let path = scene.path(HIDDEN).join("journal");
    let journal = fs::read(&path).unwrap();
    fs::write(path, &journal[..journal.len() - 1]).unwrap();
    interrupt_halfway(&scene, &recipe);
    let report = resume(&scene, &scene.out, &recipe, |_| false).unwrap();
    assert_eq!(scene.neighbours(), ["out"]);
    assert_eq!(report.error, unbroken(&scene, &recipe, "").error);
    assert!(contents(&scene.out) == contents(&scene.path("unbroken")));
}

/// The status of a slow run, which is sent a signal once it has begun to write.
#[cfg(unix)]
fn signalled(scene: &Scene, preparation: &str, signal: &str) -> Option<i32> {
    let mut slow = in_shell(preparation, "quantize --quiet --self-calibrate --windows 8");
    slow.args([&scene.source, &scene.out]).stderr(std::process::Stdio::null());
    let mut child = slow.spawn().unwrap();
    while scene.neighbours().is_empty() && child.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    let kill = format!("kill -{signal} {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    child.wait().unwrap().code()
}

#[cfg(unix)]
#[test]
fn a_request_to_end_cleans_up_unless_it_is_to_be_ignored() {
    let scene = Scene::copy_of(LLAMA);
    // The tests themselves may have been started with other signals ignored.
    assert!(signalled(&scene, ":", "TERM") == Some(1) && scene.neighbours().is_empty());
    for signal in ["HUP", "INT"] {
        let scene = Scene::copy_of(LLAMA);
        assert_eq!(signalled(&scene, &format!("trap '' {signal}"), signal), Some(0));
        assert_eq!(scene.neighbours(), ["out"]);
    }
}
