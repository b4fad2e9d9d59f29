import tensorflow_datasets as tfds


def prepare(data_dir, features, example, count=12, shards=2):
    """A builder whose `train` split has `example(i)` for each i, in ArrayRecord files."""

    with tfds.core.registered.skip_registration():

        class Made(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features)
                )

            def _split_generators(self, dl_manager):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                return ((i, example(i)) for i in range(count))

    builder = Made(data_dir=data_dir, file_format="array_record")
    locally = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=locally)
    return builder
