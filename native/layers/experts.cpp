#include "experts.h"

#include "../elementary.h"

namespace forerun {
namespace {

constexpr int kMaxChosenExperts = 64;

// A visit is one pair of a row and an expert that it chose. Each visit has its own result, and a
// row sums its results by ascending expert, so the other rows cannot affect it.
class Experts : public FeedForward {
 public:
  Experts(const ExpertWeights& weights, Workspace& work)
      : weights_(weights),
        work_(work),
        chosen_(weights.routing.chosen),
        scores_(work.buffer("scores", weights.router.outputs)),
        shared_scores_(work.buffer("shared scores", weights.shared_gate.outputs)),
        shared_results_(work.buffer("shared results", weights.shared ? work.hidden : 0)),
        gate_(work.buffer("expert gate", weights.gate.outputs, chosen_)),
        results_(work.buffer("expert results", work.hidden, chosen_)) {
    if (weights.shared) shared_.emplace(*weights.shared, work);
  }

  void forward() override {
    const ExpertWeights& w = weights_;
    RowBuffer* shared_inner = nullptr;
    if (shared_) {
      work_.normalise(w.input_norm, {&w.shared->gate, &w.shared->up, &w.shared_gate, &w.router});
      shared_inner = &shared_->project_up();
    }
    if (!shared_ || !w.router_norm.empty()) {
      work_.normalise(w.router_norm.empty() ? w.input_norm : w.router_norm, {&w.router});
    }
    work_.project({{w.router, scores_}, {w.shared_gate, shared_scores_}});
    choices_.resize(size_t(work_.rows) * chosen_);
    work_.pool.run(work_.rows, [&](int row, int) {
      route(w.routing, scores_[row], w.router.outputs, &choices_[row * chosen_]);
      if (!w.experts_norm.empty()) {
        work_.apply_norm(w.experts_norm, work_.residual[row], work_.normalised[row]);
      }
    });
    group_visits();
    project_up();
    project_down(shared_inner);
    work_.pool.run(work_.rows, [&](int row, int) { combine_results(row); });
  }

 private:
  struct Visit {
    int set;     // the expert's index among the active experts
    int offset;  // the visit's index among that expert's visits
  };

  void group_visits() {
    set_of_.assign(weights_.router.outputs, 0);
    for (const Choice& choice : choices_) ++set_of_[choice.expert];
    experts_.clear();
    firsts_.clear();
    for (int expert = 0, first = 0; expert < weights_.router.outputs; ++expert) {
      if (!set_of_[expert]) continue;
      firsts_.push_back(first);
      first += set_of_[expert];
      set_of_[expert] = int(experts_.size());
      experts_.push_back(expert);
    }
    counts_.assign(experts_.size(), 0);
    visits_.clear();
    for (const Choice& choice : choices_) {
      const int set = set_of_[choice.expert];
      visits_.push_back({set, counts_[set]++});
    }
  }

  void project_up() {
    const int sets = int(experts_.size()), groups = output_groups(weights_.gate);
    MatmulInputs& inputs = work_.expert_inputs;
    inputs.reset(counts_.data(), sets, {&weights_.gate, &weights_.up});
    work_.pool.run(work_.rows, [&](int row, int) {
      const Visit* visits = &visits_[row * chosen_];
      inputs.set_row(visits->offset, work_.normalised[row], visits->set);
      for (int i = 1; i < chosen_; ++i) {
        inputs.copy_row(visits->offset, visits->set, visits[i].offset, visits[i].set);
      }
    });
    work_.reserve_scratch(MatmulInputs::gated_scratch_floats(work_.rows));
    work_.pool.run(sets * groups, [&](int task, int thread) {
      const int set = task / groups;
      inputs.multiply_gated(matrix_at(weights_.gate, experts_[set]),
                            matrix_at(weights_.up, experts_[set]), weights_.activation,
                            task % groups, gate_[firsts_[set]], gate_.stride(),
                            floats_of(work_.scratch[thread]), set);
    });
  }

  void project_down(RowBuffer* shared_inner) {
    const int sets = int(experts_.size()), groups = output_groups(weights_.down);
    if (shared_) work_.prepare(*shared_inner, {&weights_.shared->down});
    work_.expert_inputs.reset(counts_.data(), sets, {&weights_.down});
    work_.pool.run(sets, [&](int set, int) {
      for (int offset = 0; offset < counts_[set]; ++offset) {
        work_.expert_inputs.set_row(offset, gate_[firsts_[set] + offset], set);
      }
    });
    work_.pool.run((sets + bool(shared_)) * groups, [&](int task, int) {
      const int set = task / groups, group = task % groups;
      if (set == sets) {
        work_.inputs.multiply(weights_.shared->down, group, shared_results_[0],
                              shared_results_.stride());
      } else {
        work_.expert_inputs.multiply(matrix_at(weights_.down, experts_[set]), group,
                                     results_[firsts_[set]], results_.stride(), false, set);
      }
    });
  }

  void combine_results(int row) {
    const int hidden = work_.hidden;
    float *sum = work_.branch[row], *spare = work_.normalised[row];
    std::fill_n(sum, hidden, 0.0f);
    for (int index = row * chosen_; index < (row + 1) * chosen_; ++index) {
      const auto [set, offset] = visits_[index];
      add_scaled(results_[firsts_[set] + offset], choices_[index].weight, hidden, sum);
    }
    if (!weights_.experts_output_norm.empty()) {
      work_.apply_norm(weights_.experts_output_norm, sum, spare);
      std::copy_n(spare, hidden, sum);
    }
    if (shared_) {
      const Norm& norm = weights_.shared->residual_add.norm;
      if (!norm.empty()) work_.apply_norm(norm, shared_results_[row], spare);
      const float share =
          weights_.shared_gate.outputs ? 1 / (1 + portable_exp(-shared_scores_[row][0])) : 1;
      add_scaled(norm.empty() ? shared_results_[row] : spare, share, hidden, sum);
    }
    work_.add_branch(row, weights_.residual_add);
  }

  const ExpertWeights weights_;
  Workspace& work_;
  const int chosen_;
  std::optional<GatedMlp> shared_;
  RowBuffer &scores_, &shared_scores_, &shared_results_;
  RowBuffer &gate_, &results_;  // by visit, expert after expert

  std::vector<Choice> choices_;                 // row after row
  std::vector<Visit> visits_;                   // parallel to choices_
  std::vector<int> set_of_;                     // by expert
  std::vector<int> experts_, counts_, firsts_;  // by set
};

}  // namespace

std::unique_ptr<FeedForward> build(const ExpertWeights& weights, Workspace& work) {
  const int hidden = work.hidden, intermediate = weights.gate.outputs,
            experts = weights.router.outputs;
  const Routing& routing = weights.routing;
  require(routing.chosen >= 1 && routing.chosen <= smaller(experts, kMaxChosenExperts),
          "a row takes 1 to 64 of the experts");
  require(sized(weights.router, experts, hidden) &&
              sized(weights.gate, intermediate, hidden, experts) &&
              sized(weights.up, intermediate, hidden, experts) &&
              sized(weights.down, hidden, intermediate, experts),
          "a layer's experts have the wrong shape");
  require(!weights.shared_gate.outputs || (sized(weights.shared_gate, 1, hidden) &&
                                           weights.shared && weights.router_norm.empty()),
          "a shared expert's gate does not fit");
  require(work.fits_input(weights.input_norm) &&
              absent_or_sized(weights.residual_add.norm, hidden) &&
              absent_or_sized(weights.router_norm, hidden) &&
              absent_or_sized(weights.experts_norm, hidden) &&
              absent_or_sized(weights.experts_output_norm, hidden) &&
              absent_or_sized(routing.choice_bias, experts) &&
              absent_or_sized(routing.expert_scales, experts),
          "a layer's norms have the wrong size");
  return std::make_unique<Experts>(weights, work);
}

}  // namespace forerun
