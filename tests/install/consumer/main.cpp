#include <reloom/reloom.h>

#include <iostream>

int main() {
  reloom::sample("hf", {.model = "tiny-gpt-oss"});
  const reloom::Weights source = reloom::Weights::open("hf");
  source.save("megatron", {.layout = "megatron"});
  std::cout << (reloom::verify(source, reloom::Weights::open("megatron")).same ? "same\n" : "no\n");
  try {
    reloom::Weights::open("./nothing");
  } catch (const reloom::Error&) {
    std::cout << "refused\n";
  }
}
