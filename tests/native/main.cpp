// Runs the one test that is named on the command line, in the current directory.
#include "support.h"

int main(int count, char** arguments) {
  CHECK(count == 2 && tests().contains(arguments[1]));
  tests().at(arguments[1])();
}
