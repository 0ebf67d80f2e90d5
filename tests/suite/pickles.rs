//! State dicts, as `torch.save` wrote them.

use microscale::Checkpoint;

use crate::support::*;

const ZIPPED: &str = "fixtures/pickles/zipped.bin";

#[cfg(not(feature = "pickle"))]
#[test]
fn without_the_feature_a_line_of_python_is_offered() {
    assert_fails(Checkpoint::open(ZIPPED), &["zipped.bin", "`pickle`", "weights_only=True"]);
}

#[cfg(feature = "pickle")]
mod with_the_feature {
    use std::fs;

    use microscale::Format;
    use serde_json::json;

    use super::*;

    #[track_caller]
    fn assert_is_the_state_dict(found: &Checkpoint) {
        let expected = Checkpoint::open("fixtures/pickles/expected.safetensors").unwrap();
        assert_eq!(names_of(found), names_of(&expected));
        for name in names_of(found) {
            let [found, expected] = [found, &expected].map(|entry| {
                let info = entry.info(&name).unwrap();
                (info.shape(), info.stored_type(), entry.bytes(&name).unwrap())
            });
            assert_eq!(found, expected, "{name}");
        }
    }

    #[test]
    fn every_container_gives_the_same_tensors() {
        for name in ["zipped.bin", "legacy.pth", "training.pt"] {
            assert_is_the_state_dict(
                &Checkpoint::open(format!("fixtures/pickles/{name}")).unwrap(),
            );
        }
    }

    #[test]
    fn an_indexed_pickle_comes_out_as_safetensors() {
        let scene = Scene::empty();
        let shard = "pytorch_model-00001-of-00001.bin";
        let names = names_of(&Checkpoint::open(ZIPPED).unwrap());
        let map: serde_json::Value = names.iter().map(|name| (name, shard)).collect();
        scene.write("config.json", "{}");
        scene.write("pytorch_model.bin.index.json", json!({"weight_map": map}).to_string());
        assert_fails(scene.open(), &[shard]);

        scene.write(shard, fs::read(ZIPPED).unwrap());
        scene.write("training_args.bin", "never read");
        assert_is_the_state_dict(&scene.open().unwrap());
        assert_eq!(quantized_names(&scene.quantize(Format::MXFP4).unwrap()).len(), 2);
        let written: Vec<_> = contents(&scene.out).into_keys().collect();
        assert_eq!(written, ["README.md", "config.json", "model.safetensors"]);
    }

    #[test]
    fn a_damaged_pickle_is_an_error_and_never_a_panic() {
        let scene = Scene::empty();
        let read_all = |bytes: &[u8]| {
            scene.write("pytorch_model.bin", bytes);
            let checkpoint = scene.open()?;
            names_of(&checkpoint).iter().try_for_each(|name| checkpoint.bytes(name).map(drop))
        };
        for name in ["zipped.bin", "legacy.pth"] {
            let whole = fs::read(format!("fixtures/pickles/{name}")).unwrap();
            for place in (0..whole.len()).step_by(7) {
                assert_fails(read_all(&whole[..place]), &["pytorch_model.bin"]);
                let mut changed = whole.clone();
                changed[place] ^= 0x41;
                _ = read_all(&changed);
            }
        }
    }

    #[test]
    fn a_whole_module_is_not_called_damaged() {
        let scene = Scene::empty();
        scene.write("model.pt", b"\x80\x02cmine\nModel\n)R.");
        assert_fails(scene.open(), &["model.pt", "mine.Model", "state_dict()"]);
    }

    #[test]
    fn a_call_in_a_pickle_is_not_made() {
        let scene = Scene::empty();
        let call = format!("cos\nmkdir\n(V{}\ntR.", scene.out.display());
        scene.write("pytorch_model.bin", [b"\x80\x02", call.as_bytes()].concat());
        assert_fails(scene.open(), &["pytorch_model.bin"]);
        assert!(!scene.out.exists());
    }
}
