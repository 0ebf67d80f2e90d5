//! One plan, run by several workers.

use microscale::{
    Checkpoint, ErrorKind, FinishedPart, Format, Layout, Plan, PlanPart, Recipe, Result, Target,
};

use crate::support::*;

/// As another process would: from the files, and with nothing but JSON in between.
fn work(scene: &Scene, target: &Target, recipe: &Recipe, part: &PlanPart) -> Result<FinishedPart> {
    let part = serde_json::from_str(&serde_json::to_string(part).unwrap()).unwrap();
    let finished = plan(scene, target, recipe).run_part(&part)?;
    Ok(serde_json::from_str(&serde_json::to_string(&finished).unwrap()).unwrap())
}

fn plan(scene: &Scene, target: &Target, recipe: &Recipe) -> Plan<'static> {
    Plan::quantize(&scene.open().unwrap(), target.clone(), recipe.clone()).unwrap().into_owned()
}

#[test]
fn parts_in_any_order_and_any_number_of_times_give_the_bytes_of_one_process() {
    let recipe = Recipe::new(Format::NVFP4);
    for (model, layout) in [("llama", Layout::NATIVE), ("mixtral", Layout::COMPRESSED_TENSORS)] {
        let scene = with_tokenizer(model);
        let target = |path| Target::new(path).layout(layout).max_shard_size(20_000);
        let alone = scene.quantize_to(target(scene.path("alone")), recipe.clone()).unwrap();

        let target = target(scene.out.clone());
        let shared = plan(&scene, &target, &recipe).run_shared(|parts| {
            assert!(parts.len() > 4 && !scene.out.exists());
            let twice = parts.iter().rev().flat_map(|part| [part, part]);
            twice.map(|part| work(&scene, &target, &recipe, part)).collect::<Vec<_>>()
        });
        assert_eq!(contents(&scene.out), contents(&scene.path("alone")));
        let [shared, alone] = [shared.unwrap(), alone].map(|entry| entry.error.unwrap().snr_db());
        assert!((shared - alone).abs() < 1e-9);
    }
}

#[test]
fn a_missing_part_leaves_nothing_and_a_late_one_is_refused() {
    let scene = Scene::copy_of(LLAMA);
    let target = Target::new(&scene.out);
    let recipe = Recipe::new(Format::MXFP4);
    let mut late = None;
    let outcome = plan(&scene, &target, &recipe).run_shared(|mut parts| {
        late = parts.pop();
        parts.into_iter().map(|part| work(&scene, &target, &recipe, &part))
    });
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(scene.neighbours().is_empty());

    // Another plan now has files of the same names in that place.
    let late = late.unwrap();
    let other = Recipe::new(Format::MXFP8_E4M3);
    let outcome = plan(&scene, &target, &other).run_shared(|parts| {
        assert_fails(work(&scene, &target, &recipe, &late), &["not being written by this plan"]);
        assert_fails(work(&scene, &target, &other, &late), &["another plan's"]);
        parts.into_iter().map(|part| work(&scene, &target, &other, &part))
    });
    assert!(outcome.is_ok());
}

#[test]
fn the_error_of_a_part_is_that_of_the_run() {
    let scene = Scene::copy_of(LLAMA);
    let shared = plan(&scene, &Target::new(&scene.out), &Format::MXFP4.into());
    let lost = Box::<dyn std::error::Error>::from("a node was lost");
    assert_eq!(shared.run_shared(|_| [Err(lost)]).unwrap_err().to_string(), "a node was lost");
    assert!(scene.neighbours().is_empty());
}

#[test]
fn a_shared_run_resumes_after_the_parts_that_came_back() {
    let scene = Scene::copy_of(LLAMA);
    let target = Target::new(&scene.out).resumable();
    let recipe = Recipe::new(Format::MXFP4);
    let mut counts = Vec::new();
    for most in [3, usize::MAX] {
        let outcome = plan(&scene, &target, &recipe).run_shared(|parts| {
            counts.push(parts.len());
            parts.into_iter().take(most).map(|part| work(&scene, &target, &recipe, &part))
        });
        assert_eq!(outcome.is_ok(), most > 3);
    }
    assert_eq!(counts[1], counts[0] - 3);
    Plan::quantize(&Checkpoint::open(LLAMA).unwrap(), scene.path("alone"), recipe)
        .unwrap()
        .run()
        .unwrap();
    assert_eq!(contents(&scene.out), contents(&scene.path("alone")));
}
