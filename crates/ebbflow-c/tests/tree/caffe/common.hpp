// The part of a Caffe tree that caffe/syncedmem.hpp relies on.
#pragma once

namespace caffe {

class Caffe {
 public:
  enum Brew { CPU, GPU };
  static Brew mode() { return current(); }
  static void set_mode(Brew mode) { current() = mode; }

 private:
  static Brew& current() {
    static Brew mode = CPU;
    return mode;
  }
};

}  // namespace caffe
