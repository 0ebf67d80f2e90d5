//! Valid files with a few bytes changed: an error or a result, and never a panic.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::support::{Scene, contents, seeded};

fn models() -> Vec<std::path::PathBuf> {
    let layouts =
        fs::read_dir("fixtures/layouts").unwrap().map(|entry| entry.unwrap().path().join("model"));
    let mut models: Vec<_> = layouts.chain(["fixtures/native".into()]).collect();
    models.sort();
    models
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_mutated_checkpoint_is_refused_or_reads_in_its_stated_shapes(
        model in select(models()),
        file: Index,
        edits in prop::collection::vec((any::<Index>(), any::<u8>()), 1..4),
    ) {
        let scene = Scene::copy_of(&model);
        let files: Vec<_> = contents(&model).into_iter().collect();
        let (name, mut bytes) = file.get(&files).clone();
        for (place, value) in edits {
            // Headers come first, and a digit for a digit gets past the parser.
            let place = place.index(bytes.len().min(2000));
            let digit = (place..bytes.len()).find(|&at| bytes[at].is_ascii_digit()).filter(|_| value % 3 > 0);
            bytes[digit.unwrap_or(place)] = if digit.is_some() { b'0' + value % 10 } else { value };
        }
        scene.write(&name, bytes);
        // Whatever it finds, it comes to an end.
        _ = scene.open().and_then(|checkpoint| microscale::check(&checkpoint));
        match scene.open() {
            Err(error) => prop_assert!(error.to_string().contains("the sourcé")),
            Ok(checkpoint) => for tensor in checkpoint.tensors() {
                prop_assert!(checkpoint.array(tensor.name()).ok().is_none_or(|array| array.shape() == tensor.shape()));
                prop_assert!(checkpoint.tensor(tensor.name()).ok().is_none_or(|read| read.shape() == tensor.shape()));
            },
        }
    }
}
