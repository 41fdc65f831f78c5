from anchordet.checkpoints.format import VOC_CHECKPOINT_PATH, Checkpoint


def test_the_packaged_checkpoint_gets_its_overrides_only_by_name():
    config = Checkpoint.load("voc").config
    assert config.intensity_range == "per_image"
    assert config.overlapping_classes == [["motorbike", "person"], ["person", "sofa"]]
    assert Checkpoint.load(VOC_CHECKPOINT_PATH).config.intensity_range == "bit_depth"
