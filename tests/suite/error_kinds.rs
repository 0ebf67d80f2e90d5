//! Programs act on the kind of an error, so each failure keeps its own.

use std::error::Error;
use std::fmt::Debug;
use std::io;
use std::ops::ControlFlow;

use microscale::ndarray::Array1;
use microscale::{Checkpoint, ErrorKind, Format, Layout, MxTensor, Plan, Recipe, Result, Target};

use crate::support::*;

fn kind<T: Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[test]
fn a_wrong_call_has_its_kind() {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let to = |layout| Target::new(&scene.out).layout(layout);
    let packed = Checkpoint::open("fixtures/layouts/ct-mxfp4/model").unwrap().tensor(UP).unwrap();

    assert_eq!(kind("mxfp5".parse::<Format>()), ErrorKind::InvalidArgument);
    assert_eq!(
        kind(scene.quantize(Recipe::new(Format::MXFP4).keep("x"))),
        ErrorKind::InvalidArgument
    );
    assert_eq!(kind(scene.quantize_to(&scene.source, Format::MXFP4)), ErrorKind::InvalidArgument);
    assert_eq!(kind(packed.matvec(&Array1::ones(3))), ErrorKind::Shape);
    assert_eq!(kind(source.array_slice::<f32>(UP, 0..65)), ErrorKind::Shape);
    assert_eq!(kind(MxTensor::from_planes(Format::MXFP4, &[32], [0], [0])), ErrorKind::Shape);
    assert_eq!(kind(source.array("absent")), ErrorKind::NotFound);
    assert_eq!(kind(source.tensor(UP)), ErrorKind::Unsupported);
    assert_eq!(kind(scene.quantize_to(to(Layout::MLX), Format::MXINT8)), ErrorKind::Unsupported);
}

#[test]
fn a_failing_file_has_its_kind() {
    let scene = Scene::empty();
    assert_eq!(kind(Checkpoint::open(scene.path("absent"))), ErrorKind::NotFound);
    assert_eq!(kind(scene.open()), ErrorKind::NotFound);
    scene.write("model.bin", b"\x80\x02cmine\nModel\n)R.");
    assert_eq!(kind(scene.open()), ErrorKind::Unsupported);
    scene.write("model.safetensors", [0; 3]);
    assert_eq!(kind(scene.open()), ErrorKind::InvalidFile);
    scene.write("model.safetensors", file_of(&[in_f32(UP, &[1, 32], &[f32::NAN; 32])]));
    assert_eq!(kind(scene.quantize(Format::MXFP4)), ErrorKind::NonFinite);
}

#[test]
fn a_failing_run_has_its_kind() {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let plan = Plan::quantize(&source, &scene.out, Format::MXFP4).unwrap();
    assert_eq!(kind(plan.run_with(|_| ControlFlow::Break(()))), ErrorKind::Cancelled);
    scene.quantize(Format::MXFP4).unwrap();
    assert_eq!(kind(scene.quantize(Format::MXFP4)), ErrorKind::AlreadyExists);
    #[cfg(unix)]
    assert_eq!(
        kind(scene.quantize_to(scene.out.join("config.json/a"), Format::MXFP4)),
        ErrorKind::Io
    );
}

#[test]
fn an_error_tells_its_file_its_tensor_and_its_source() {
    let scene = Scene::model(llama_config(), &[in_f32(UP, &[1, 32], &[f32::NAN; 32])]);
    let error = scene.quantize(Format::MXFP4).unwrap_err();
    assert_eq!(error.file(), Some(&*scene.source.join("model.safetensors")));
    assert_eq!(error.tensor(), Some(UP));
    assert!(error.source().is_none());

    let error = Checkpoint::open(scene.path("absent.gguf")).unwrap_err();
    let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::NotFound);
}

#[test]
fn comparing_and_checking_count_to_their_totals_and_can_be_cancelled() {
    let source = Checkpoint::open(LLAMA).unwrap();
    let mut last = [None; 2];
    let note = |last: &mut Option<_>, progress| {
        *last = Some(progress);
        ControlFlow::Continue(())
    };
    microscale::compare_with(&source, &source, |entry| note(&mut last[0], entry)).unwrap();
    microscale::check_with(&source, |entry| note(&mut last[1], entry)).unwrap();
    assert!(
        last.iter()
            .all(|entry| entry.is_some_and(|entry| entry.done == entry.total && entry.done > 0))
    );

    let cancel = |_| ControlFlow::Break(());
    assert_eq!(kind(microscale::compare_with(&source, &source, cancel)), ErrorKind::Cancelled);
    assert_eq!(kind(microscale::check_with(&source, cancel)), ErrorKind::Cancelled);
}
