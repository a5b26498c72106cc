#include "models/modules/decoder.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/module.h"
#include "models/modules/mlp.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace {

using Row = SettingRow;

// Far above any model, and low enough that a hostile config cannot exhaust memory.
constexpr int64_t kMostLayers = 4096;
constexpr int64_t kMostInAll = 1 << 17;

void build_decoder(const Settings& s, ModelBuilder& model) {
  model.matrix("embedding", s[kVocab], s[kHidden], {Use::kEmbedding});
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    model.enter(Tower::kMain, layer);
    model.add_layer();
  }
  model.enter(Tower::kMain, kNoLayer);
  model.norm("final_norm", s[kHidden]);
  if (!s[kTied] && has_language_head(s)) model.matrix("head", s[kVocab], s[kHidden], {Use::kHead});
  build_score_head(s, model);
}

void check_decoder(const Settings& s) {
  if (s[kNormEps] < 0) fail("'rms_norm_eps' is negative: {}", s[kNormEps]);
}

void read_decoder_fields(const Json& /*fields*/, Settings& stated) {
  if (stated.has(kLayers)) checked_layer_count(stated[kLayers]);
}

void write_decoder_fields(const Settings& s, Launch& launch) {
  launch.fields["normalization"] = "RMSNorm";
  write_score_fields(s, launch);
  // slime pads --vocab-size itself.
  if (launch.flavor == MegatronFlavor::kSlime) return;
  // Megatron-LM would size the embedding by the tokenizer, which is often smaller, and crop it.
  launch.arguments["padded_vocab_size"] = s[kVocab];
  if (s[kVocab] % 8 == 0) return;
  launch.notes.push_back(fmt::format(
      "the vocabulary of {} is not padded: under a tensor parallel size that does not divide "
      "it, {}; Megatron fills the new rows with zeros",
      s[kVocab],
      launch.flavor == MegatronFlavor::kBridge ? "set should_pad_vocab"
                                               : "round --padded-vocab-size up"));
}

Places decoder_places() {
  Places places = score_head_in_megatron();
  places.insert(places.begin(),
                {{"embedding.word_embeddings.weight", "embedding", Split::kVocabulary},
                 {"decoder.final_layernorm.weight", "final_norm"},
                 {"output_layer.weight", "head", Split::kVocabulary}});
  return places;
}

}  // namespace

int64_t checked_layer_count(int64_t layers) {
  if (layers < 1) fail("the number of layers should be positive, not {}", layers);
  if (layers > kMostLayers) fail("{} layers are over the limit of {}", layers, kMostLayers);
  return layers;
}

void check_total(const Settings& settings, int64_t in_each, std::string_view what) {
  if (in_each * settings[kLayers] <= kMostInAll) return;
  fail("{} layers of {} {} are over the limit of {} in all", settings[kLayers], in_each, what,
       kMostInAll);
}

PerLayer in_every_layer(const Settings& settings, int64_t value) {
  PerLayer pattern(static_cast<size_t>(settings[kLayers]), value);
  return pattern;
}

const Module& modules::decoder() {
  return made_once([] {
    return Module{
        .name = "decoder",
        .build = build_decoder,
        .check = check_decoder,
        .settings =
            {
                {&kLayers, "num_layers", "--num-layers", Row::kSizeFlag},
                {&kHidden, "hidden_size", "--hidden-size", Row::kSizeFlag},
                {&kDenseWidth, "ffn_hidden_size", "--ffn-hidden-size", Row::kSizeFlag | Row::kKept,
                 has_dense_layers},
                {&kMaxPositions, "seq_length", "--max-position-embeddings", Row::kKept, never},
                {&kVocab, "vocab_size", "--vocab-size"},
                {nullptr, "padded_vocab_size", "--padded-vocab-size"},
                {&kTied, "share_embeddings_and_output_weights",
                 "--untie-embeddings-and-output-weights", Row::kNegated | Row::kKept,
                 has_language_head},
                {&kLabels, "", "", Row::kOptional,
                 [](const Settings& s) { return !has_language_head(s); }},
                {&kScoreMean, "", "", Row::kOptional, has_score_head},
                {&kScoreDeviation, "", "", Row::kOptional, has_score_head},
                // Its parameters show whatever matters of these.
                {&kScoreForm, "", "", Row::kKept, never},
                {&kScoreBias, "", "", Row::kKept, never},
                {&kScoreRenamed, "", "", Row::kKept, never},
                {nullptr, "normalization", "--normalization"},
                {&kNormEps, "layernorm_epsilon", "--norm-epsilon"},
                {nullptr, "add_bias_linear", "--disable-bias-linear", Row::kNegated},
            },
        .read_fields = read_decoder_fields,
        .write_fields = write_decoder_fields,
        .megatron = decoder_places(),
    };
  });
}

}  // namespace reloom
